"""Carries out a lease: sends the request, retries it and relays the answer."""
