"""The router: chooses a replica for each request and relays it."""
