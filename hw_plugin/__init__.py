"""A vLLM platform whose device is the host CPU.

vLLM imports this package while it detects its platform, so nothing here may import vLLM.
"""

import logging

# vLLM's handler and level apply to loggers under its name.
logger = logging.getLogger("vllm.hw_plugin")


class Refusal(ValueError):
    """Something that the plugin cannot run. The message gives the cause and the remedy."""
