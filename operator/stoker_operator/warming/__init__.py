"""Warming, with or without Kubernetes."""
