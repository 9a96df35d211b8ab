"""Decides whether this plugin is vLLM's platform.

This runs in the middle of vLLM's platform detection, where importing its internals is unsafe.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import metadata
from typing import NoReturn

from hw_plugin import Refusal
from hw_plugin.config import releases, settings
from hw_plugin.startup import command, environment, log_filters

PLATFORM = "hw_plugin.platform.HwPlatform"

# Set by `hw-plugin patches --check`, whose job is to try the hijacks on an unsupported vLLM.
any_vllm_version: ContextVar[bool] = ContextVar("any_vllm_version", default=False)
_asking_others: ContextVar[bool] = ContextVar("asking_others", default=False)


@dataclass(frozen=True)
class Decision:
    active: bool
    reason: str


def check_vllm_version(installed: str) -> None:
    releases.check_not_too_old(installed)


def _rivals(selected: list[str] | None) -> Iterator[tuple[str, Callable[[], object]]]:
    from vllm.platforms import builtin_platform_plugins

    for name, probe in builtin_platform_plugins.items():
        if name != "cpu":
            yield f"vLLM has a working {name} accelerator", probe
    for entry in metadata.entry_points(group="vllm.platform_plugins"):
        if entry.name != "hw_plugin" and (selected is None or entry.name in selected):
            probe = functools.partial(lambda entry: entry.load()(), entry)
            yield f"the platform plugin {entry.name!r} claims this machine", probe


def _rival(selected: list[str] | None) -> str | None:
    token = _asking_others.set(True)
    try:
        for claim, probe in _rivals(selected):
            try:
                if probe() is not None:
                    return claim
            except Exception:
                # vLLM runs the same probe, counts a failure as no claim, and logs it.
                continue
        return None
    finally:
        _asking_others.reset(token)


@functools.cache
def decide() -> Decision:
    """Returns whether the plugin is active, and why. Raises Refusal if it should be but cannot."""
    mode = settings.mode()
    if mode == "off":
        return Decision(False, "HW_PLUGIN is off")
    from vllm import envs

    selected = envs.VLLM_PLUGINS
    if selected is not None and "hw_plugin" not in selected:
        return Decision(False, "VLLM_PLUGINS is set and does not list hw_plugin")
    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
        cause = "VLLM_TARGET_DEVICE=cpu makes vLLM use its own CPU platform and ask no plugin"
        if mode == "auto" and "cpu" in metadata.version("vllm"):
            return Decision(False, cause)
        command.prepare()  # vLLM has not called claim_platform.
        raise Refusal(f"{cause}. Unset it to use vllm-hw-plugin, or set HW_PLUGIN=off.")
    if mode == "auto" and (rival := _rival(selected)):
        return Decision(False, f"{rival}; set HW_PLUGIN=on to use the CPU anyway")
    if not any_vllm_version.get():
        check_vllm_version(metadata.version("vllm"))
    settings.check()
    return Decision(True, "HW_PLUGIN is on" if mode == "on" else "nothing else claims this machine")


def claim_platform() -> str | None:
    """The vllm.platform_plugins entry point."""
    if _asking_others.get():
        return None  # A plugin as polite as this one is asking back.
    try:
        active = decide().active
    except Refusal:
        command.prepare()
        # vLLM would swallow it here, but not when it goes on to construct the platform.
        return f"{__name__}.{refused_platform.__name__}"
    if not active:
        return None
    command.prepare()
    environment.set_defaults()
    log_filters.install()
    return PLATFORM


def refused_platform() -> NoReturn:
    decide()
    raise AssertionError("the refusal has gone away")
