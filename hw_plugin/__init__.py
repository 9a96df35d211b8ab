"""A vLLM platform whose device is the host CPU.

vLLM imports this package while it detects its platform, so nothing here may import vLLM.
"""


class Refusal(ValueError):
    """Something that the plugin cannot run. The message gives the cause and the remedy."""
