"""The host's cores, memory and NUMA nodes, their division among ranks, and its cache of models."""

from hw_plugin.host.resources import Host, Memory

__all__ = ["Host", "Memory"]
