"""Our defaults for the variables of vLLM and LMCache. Child processes inherit them."""

import os

# Above a phone's 50 or 64 megapixels. vLLM's own limit is 179, which take 2 GB to process.
MAX_IMAGE_PIXELS = 1 << 26


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _keep_usage_private() -> None:
    switches = ("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK")
    is_wanted = {*map(_value, switches)} - {""} == {"0"}
    os.environ["VLLM_NO_USAGE_STATS"] = "0" if is_wanted else "1"
    if _value("LMCACHE_TRACK_USAGE") not in ("1", "true", "yes", "on"):
        os.environ["LMCACHE_TRACK_USAGE"] = "false"  # It knows only this spelling.


def set_defaults() -> None:
    _keep_usage_private()
    os.environ.setdefault("VLLM_MAX_IMAGE_PIXELS", str(MAX_IMAGE_PIXELS))
    # vLLM takes a blank value for a GPU that Ray has yet to assign, and leaves Triton on.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
