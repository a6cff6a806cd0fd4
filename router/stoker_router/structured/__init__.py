"""`POST /v1/structured`: data that is valid against a schema, or an error that says why."""
