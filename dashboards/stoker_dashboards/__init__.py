"""Grafana dashboards and alert rules."""
