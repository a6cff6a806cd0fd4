"""Keeps declared LoRA adapters loaded: `plan` decides, and `keeper` observes and applies."""
