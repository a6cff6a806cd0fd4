"""Why prompt tokens were not found cached."""
