"""The types of what the engine utilities return, for users to import."""
