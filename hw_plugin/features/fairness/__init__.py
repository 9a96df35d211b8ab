"""One large request does not hold up the others."""
