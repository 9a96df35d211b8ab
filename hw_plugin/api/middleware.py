"""Adds the features' middleware to the API server."""

from collections.abc import Collection
from pkgutil import resolve_name

from fastapi import FastAPI

from hw_plugin.catalog import FEATURES

# Each with its hijack, in the order that a request passes them.
MIDDLEWARE = [(name, resolve_name(path)) for each in FEATURES for name, path in each.middleware]


def add(app: FastAPI, hijacks: Collection[str]) -> None:
    for hijack, middleware in reversed(MIDDLEWARE):
        if hijack in hijacks:
            app.add_middleware(middleware)
