"""Which replica gets a request. Nothing here reads a clock or a socket."""
