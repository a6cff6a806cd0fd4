"""What SGLang sends and expects."""
