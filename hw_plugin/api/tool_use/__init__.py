"""Tools and reasoning with no flag: what a chat template writes, and which parsers read it."""
