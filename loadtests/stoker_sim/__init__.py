"""A simulated SGLang replica: its cache, its scheduler and its HTTP surface."""
