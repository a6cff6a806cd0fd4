"""What each tenant has used, by model, adapter and day."""
