"""The releases of vLLM that the plugin runs on, and all the code that differs between them."""

import functools
import os
from importlib import metadata
from typing import Any

from packaging.version import Version

from hw_plugin import Refusal, logger

# As (major, minor), oldest first. `make test-upstream` runs the engine tests on any of them.
TESTED = ((0, 35), (0, 36))
# Child processes inherit it, so that a server warns once.
_WARNED = "_HW_PLUGIN_WARNED_OF_VLLM"


def check_not_too_old(installed: str) -> None:
    if Version(installed).release[:2] < TESTED[0]:
        oldest = ".".join(map(str, TESTED[0]))
        raise Refusal(
            f"vllm-hw-plugin does not support vLLM {installed}. Run "
            f"`pip install 'vllm>={oldest}'`, or set HW_PLUGIN=off to run vLLM without the plugin."
        )


def is_tested() -> bool:
    return Version(metadata.version("vllm")).release[:2] in TESTED


def warn_of_untested() -> None:
    installed = metadata.version("vllm")
    if os.environ.get(_WARNED) != installed:
        os.environ[_WARNED] = installed
        logger.warning(
            "vllm-hw-plugin has not been tested on vLLM %s. Everything that this configuration "
            "relies on is still there, so it goes on. `hw-plugin patches --check` checks the rest.",
            installed,
        )


@functools.cache
def _is_0_35() -> bool:
    return Version(metadata.version("vllm")).release[:2] == (0, 35)


def lora_metadata_sizes(max_loras: int, vocab_size: int) -> tuple[int, ...]:
    """Returns the last arguments of a Punica wrapper's _update_base_metadata."""
    return (max_loras, vocab_size) if _is_0_35() else (max_loras,)


def push_key(registration: dict[str, Any], request_id: str) -> str:
    """Returns the key under which a prefiller holds a decoder's registration for a push."""
    return request_id if _is_0_35() else registration["transfer_id"]


# The attribute of a NIXL worker that `push_ranks` reads.
PUSH_RANKS = "tp_mappings" if _is_0_35() else "source_ranks"


def push_ranks(prefiller: object, decoder_engine: str) -> list[int]:
    """Returns the decoder's ranks to which this rank of a prefiller writes."""
    found = getattr(prefiller, PUSH_RANKS)[decoder_engine]
    return found.all_source_ranks if _is_0_35() else sorted(set().union(*found))


# Whether the executor, once one rank's reply is an error, takes the others' for the next call's.
LEAVES_REPLIES_UNREAD = _is_0_35()


# The member of a Mamba-2 mixer that `mamba2_projections` calls.
MAMBA2_PROJECTION = "in_proj" if _is_0_35() else "_project_in"


def mamba2_projections(mixer: Any, hidden_states: object) -> tuple[Any, Any]:
    """Returns the gate, and a tensor whose last columns feed the convolution and the scan."""
    first, second = getattr(mixer, MAMBA2_PROJECTION)(hidden_states)
    return (first[:, : mixer.tped_intermediate_size], first) if _is_0_35() else (first, second)


def keep_layerwise_reload() -> None:
    """Keeps vLLM reloading weights layer by layer.

    From 0.36, vLLM would note where each weight lies in memory, to reload it there.
    Our weights are packed elsewhere, and a quantized one has no such memory at all.
    """
    if not _is_0_35():
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def append_output(outputs: Any, output: object) -> None:
    """Adds an EngineCoreOutput with no log-probabilities to a step's EngineCoreOutputs."""
    if not _is_0_35() and (packed := outputs.packed_logprobs) is not None:
        # They are held for all outputs together, and found by each output's place in the list.
        packed.cu_num_generated_tokens.append(len(packed.logprobs))
    outputs.outputs.append(output)


def given_chat_template(online_renderer: Any) -> str | None:
    """Returns the template that `--chat-template` gave the server, if any."""
    holder = online_renderer if _is_0_35() else online_renderer.chat_template_config
    return holder.chat_template


def transcript_needs_retry(output: Any, vocab_size: int, is_long: bool) -> bool:
    """Whether a greedy transcript loops or is unlikely. vLLM 0.35 retries none."""
    if _is_0_35():
        return False
    from vllm.entrypoints.speech_to_text.base.temperature_fallback import needs_fallback

    return needs_fallback(output, vocab_size, long_form=is_long)
