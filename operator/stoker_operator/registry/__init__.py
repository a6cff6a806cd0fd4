"""Keeps the registry in Redis equal to what the resources declare."""
