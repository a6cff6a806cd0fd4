"""Talking to an SGLang server: connections, and the calls that Stoker makes for itself."""
