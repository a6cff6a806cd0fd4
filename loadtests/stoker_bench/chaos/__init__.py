"""Break things in random order under load, and check every answer."""
