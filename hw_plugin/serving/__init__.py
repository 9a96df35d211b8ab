"""Limits on a request, containment of its errors, and routing by rank."""
