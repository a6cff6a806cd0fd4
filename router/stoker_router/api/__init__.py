"""The client port's routes, where a request becomes a demand on the scheduler."""
