"""Kubernetes: the API, a watched copy of a collection, and what a pod says of itself."""
