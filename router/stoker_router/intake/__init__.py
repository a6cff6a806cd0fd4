"""Reads a request: its model, its tenant's rules and its schema. The result is a `Call`."""
