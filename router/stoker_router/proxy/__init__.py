"""Carries out a lease: sends the request, retries it and relays the answer.

A client's HTTP `Request` becomes one `Call`. For each try, the scheduler gets a `Demand` and gives
a `Lease`, an `Attempt` sends the call to that replica, and an `Exchange` reads the response.
"""
