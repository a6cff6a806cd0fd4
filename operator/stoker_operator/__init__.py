"""The operator: registries, warming and readiness gates."""
