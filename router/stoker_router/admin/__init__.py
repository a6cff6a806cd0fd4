"""The admin port: metrics, probes, status and registry writes."""
