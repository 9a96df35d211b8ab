"""Declared, switchable, reversible patches. Nothing here knows about vLLM."""

from hijacks.registry.binding import Proceed
from hijacks.registry.collection import Registry
from hijacks.registry.hijack import Hijack, HijackError, State
from hijacks.registry.targets import SharedCut

__all__ = ["Hijack", "HijackError", "Proceed", "Registry", "SharedCut", "State"]
