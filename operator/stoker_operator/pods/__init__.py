"""Decides what each pod is warmed with, and when its readiness gate opens."""
