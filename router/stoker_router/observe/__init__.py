"""What the router sees of its own work: metrics, logs, traces and the status page."""
