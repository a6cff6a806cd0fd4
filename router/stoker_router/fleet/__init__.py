"""Finds and probes the workers, and reports on them to the scheduler."""
