"""What the connectors share: which kinds can run, and the identity of what they store."""
