"""Whisper's routes: a recording is decoded as needed, and goes to the engine chunk by chunk."""
