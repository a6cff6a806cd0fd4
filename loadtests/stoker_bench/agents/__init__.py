"""Closed-loop agents: each sends its next turn only when the last one has been answered."""
