"""Work on users' schemas, in child processes that can be stopped."""
