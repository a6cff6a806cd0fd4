"""Decides where and when each request runs. It does no I/O, and the time is passed in."""
