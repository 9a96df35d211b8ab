"""Activation, defaults and refusals: all that is decided before an engine starts.

vLLM imports this package while it detects its platform, so this file imports nothing.
"""
