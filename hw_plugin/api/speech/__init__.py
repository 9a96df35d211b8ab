"""Whisper's routes: a recording is decoded as it is needed, and goes to vLLM chunk by chunk."""
