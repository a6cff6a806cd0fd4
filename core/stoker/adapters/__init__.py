"""LoRA adapters: what is declared, and what the operator and the routers share about them."""
