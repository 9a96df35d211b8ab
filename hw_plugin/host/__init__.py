"""The host's cores, memory and NUMA nodes, and their division among ranks."""

from hw_plugin.host.resources import Host, Memory

__all__ = ["Host", "Memory"]
