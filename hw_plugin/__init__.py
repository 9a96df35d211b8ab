"""A vLLM platform whose device is the host CPU.

vLLM imports this package while it detects its platform, so nothing here may import vLLM.
"""

import sys

from hw_plugin.moved import MovedModules

# First, or a module of a package that has moved would be found at its new place and run twice.
sys.meta_path.insert(0, MovedModules())


class Refusal(ValueError):
    """Something that the plugin cannot run. The message gives the cause and the remedy."""
