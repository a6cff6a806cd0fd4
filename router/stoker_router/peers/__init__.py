"""Shares load and placements with the other routers."""
