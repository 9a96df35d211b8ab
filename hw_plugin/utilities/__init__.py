"""Asking a running engine where its time goes. The hijacks import this, so it imports no vLLM."""
