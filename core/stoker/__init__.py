"""What the router, the benchmarks and the command share."""
