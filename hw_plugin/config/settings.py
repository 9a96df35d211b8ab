"""The environment variables. Letter case and surrounding spaces do not matter."""

import difflib
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from hw_plugin import Refusal
from hw_plugin.config import cpu_lists

HIJACK_PREFIX = "HW_PLUGIN_HIJACK_"
NAMES = (
    "HW_PLUGIN",
    "HW_PLUGIN_HIJACKS",
    "HW_PLUGIN_ISA",
    "HW_PLUGIN_THREADS",
    "HW_PLUGIN_PACK_BF16",
    "HW_PLUGIN_EXPAND_IQ",
    "HW_PLUGIN_PREFILL_SECONDS",
    "HW_PLUGIN_SPECULATION",
    "HW_PLUGIN_PROFILE_DIR",
    "HW_PLUGIN_MMPROJ",
    "HW_PLUGIN_PROMPT_CACHE",
    "HW_PLUGIN_PROMPT_CACHE_GIB",
)
MAX_THREADS = 1024
# These two are vLLM's own.
BINDING = "VLLM_CPU_OMP_THREADS_BIND"
RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")


def _read(name: str) -> str:
    """Returns the variable, stripped and in lower case. Empty and unset both give ""."""
    return os.environ.get(name, "").strip().lower()


def _path(name: str, default: str = "") -> Path:
    return Path(os.path.expanduser(os.environ.get(name, "").strip() or default)).absolute()


def _invalid(name: str, expected: str) -> Refusal:
    return Refusal(f"{name}={os.environ[name]!r} is not valid. Set it to {expected}, or unset it.")


def switch(name: str, default: bool) -> bool:
    value = _read(name)
    if value and value not in _ON + _OFF:
        raise _invalid(name, "1/0, true/false, on/off or yes/no")
    return value in _ON if value else default


def hijack_is_on(name: str) -> bool:
    return switch(HIJACK_PREFIX + name.upper(), switch("HW_PLUGIN_HIJACKS", True))


def _auto_switch(name: str) -> Literal["auto", "on", "off"]:
    value = _read(name)
    if value in ("", "auto"):
        return "auto"
    if value not in _ON + _OFF:
        raise _invalid(name, "auto, on or off")
    return "on" if value in _ON else "off"


def mode() -> Literal["auto", "on", "off"]:
    return _auto_switch("HW_PLUGIN")


def pack_bf16() -> Literal["auto", "on", "off"]:
    return _auto_switch("HW_PLUGIN_PACK_BF16")


def expand_iq() -> Literal["auto", "on", "off"]:
    return _auto_switch("HW_PLUGIN_EXPAND_IQ")


def speculation() -> bool:
    return _auto_switch("HW_PLUGIN_SPECULATION") != "off"


def threads() -> int | None:
    value = _read("HW_PLUGIN_THREADS")
    if not value:
        return None
    if not (value.isdecimal() and 1 <= int(value) <= MAX_THREADS):
        raise _invalid("HW_PLUGIN_THREADS", f"a whole number from 1 to {MAX_THREADS}")
    return int(value)


def prefill_seconds() -> float | None:
    """Returns how long a step's prefill may take while a request decodes, or None for no bound."""
    value = _read("HW_PLUGIN_PREFILL_SECONDS") or "1"
    if value in _OFF:
        return None
    if not re.fullmatch(r"\d{1,6}(\.\d*)?|\.\d+", value := value.removesuffix("s").strip()):
        raise _invalid("HW_PLUGIN_PREFILL_SECONDS", "a number of seconds, such as 0.5, or off")
    return float(value) or None


def binding() -> Literal["auto", "nobind"] | list[list[int]]:
    """Returns "auto", "nobind", or the CPUs of each rank on this host."""
    value = _read(BINDING)
    if value in ("", "auto"):
        return "auto"
    if value in ("nobind", "all"):  # Older releases of vLLM call it `all`.
        return "nobind"
    try:
        return [cpu_lists.parse(part) for part in value.split("|")]
    except ValueError as error:
        expected = f"auto, nobind or each rank's CPUs, as in 0-31|32-63 ({error})"
        raise _invalid(BINDING, expected) from None


def reserved_cores() -> int:
    if not (value := _read(RESERVED) or "0").isdecimal():
        raise _invalid(RESERVED, "a whole number")
    return int(value)


def names_an_isa() -> bool:
    return _read("HW_PLUGIN_ISA") not in ("", "auto")


def allowed_isas(known: list[str]) -> list[str]:
    """Returns the instruction sets in `known`, best first, that HW_PLUGIN_ISA allows."""
    if not names_an_isa():
        return known
    value = _read("HW_PLUGIN_ISA")
    for index, isa in enumerate(known):
        if isa.replace("_", "") == "".join(filter(str.isalnum, value)):
            return known[index:]
    choices = ", ".join(reversed(known))
    raise _invalid("HW_PLUGIN_ISA", f"one of {choices} on this {platform.machine()} host")


def profile_dir() -> Path:
    return _path("HW_PLUGIN_PROFILE_DIR", "hw-plugin-profiles")


def mmproj() -> Path | bool:
    """Returns the file of a GGUF model's vision encoder, or else whether to look for one."""
    if (value := _read("HW_PLUGIN_MMPROJ")) in ("", "auto", *_ON, *_OFF):
        return value not in _OFF
    return _path("HW_PLUGIN_MMPROJ")


def prompt_cache() -> Path | None:
    if (value := _read("HW_PLUGIN_PROMPT_CACHE")) in _ON:
        raise _invalid("HW_PLUGIN_PROMPT_CACHE", "a folder, such as ~/.cache/prompts")
    if value in ("", *_OFF):
        return None
    return _path("HW_PLUGIN_PROMPT_CACHE")


def prompt_cache_bytes() -> int | None:
    if not (value := _read("HW_PLUGIN_PROMPT_CACHE_GIB")):
        return None
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) *(?:g|gb|gib)?", value)
    if not (found and (size := int(float(found[1]) * 2**30))):
        raise _invalid("HW_PLUGIN_PROMPT_CACHE_GIB", "a number of GiB above 0, such as 20")
    return size


def nearest(name: str, names: Iterable[str], cutoff: float = 0) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(names), n=1, cutoff=cutoff)), None)


def check() -> None:
    """Raises for a bad value or a misspelt name. The registry checks the hijacks' own switches."""
    mode()
    threads()
    binding()
    reserved_cores()
    pack_bf16()
    expand_iq()
    speculation()
    prefill_seconds()
    prompt_cache()
    prompt_cache_bytes()
    switch("HW_PLUGIN_HIJACKS", True)
    suffixes = [name.removeprefix("HW_PLUGIN") for name in NAMES[1:]]
    for name in os.environ:
        upper = name.upper()
        if name in NAMES or not upper.startswith("HW_PLUGIN_") or upper.startswith(HIJACK_PREFIX):
            continue
        # Only near misses: Kubernetes sets HW_PLUGIN_PORT and the like for a service of that name.
        if meant := nearest(upper.removeprefix("HW_PLUGIN"), suffixes, cutoff=0.7):
            raise Refusal(f"{name} is not a setting. Did you mean HW_PLUGIN{meant}?")
