"""The learned part of the warm set: what routers have seen to be hot."""
