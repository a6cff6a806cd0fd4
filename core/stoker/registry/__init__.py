"""Named, immutable, numbered schemas and prefixes, in Redis or in a folder."""
