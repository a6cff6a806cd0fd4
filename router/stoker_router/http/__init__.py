"""Sockets and HTTP, towards clients and towards engines. It knows no model."""
