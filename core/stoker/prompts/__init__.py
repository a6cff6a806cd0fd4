"""From a request to its key: render as the engine does, tokenize, hash in blocks."""
