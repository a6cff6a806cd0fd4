"""Development tools that work from a checkout."""
