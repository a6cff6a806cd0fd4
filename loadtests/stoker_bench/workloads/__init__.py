"""Traffic to replay: generated, from public traces, or from a user's own log."""
