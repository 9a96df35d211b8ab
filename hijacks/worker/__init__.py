"""Cuts into the worker, its runner and its layers."""
