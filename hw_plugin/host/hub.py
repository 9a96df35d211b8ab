"""Starts a model from the cache when the hub cannot be reached."""

import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import httpx

from hw_plugin import logger
from hw_plugin.config.vllm_types import EngineArgs

_PROBE_SECONDS = 5
# Child processes inherit it with HF_HUB_OFFLINE, and so know that the user did not set that.
_UNREACHABLE = "_HW_PLUGIN_HUB_UNREACHABLE"


def _answers(repository: str) -> bool:
    answered = threading.Event()

    def ask() -> None:
        try:
            url = f"{constants.ENDPOINT}/api/models/{repository}"
            status = hub.get_session().head(url, timeout=_PROBE_SECONDS).status_code
        except httpx.HTTPError:
            return
        if status < 500 and status != httpx.codes.TOO_MANY_REQUESTS:
            answered.set()

    # In a thread, because a timeout does not cover looking the host's name up.
    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_PROBE_SECONDS)
    return answered.is_set()


def _cached_repository(name: str, caches: Iterable[str]) -> str | None:
    found = re.match(r"\s*([\w.-]+(/[\w.-]+)?)\s*(:|$)", name)
    if not found or os.path.exists(name):
        return None
    folder = repo_folder_name(repo_id=found[1], repo_type="model")
    return found[1] if any(Path(cache, folder).is_dir() for cache in caches) else None


def probe_for(arguments: EngineArgs) -> None:
    """Goes offline if one of the models is cached and the hub is down, to avoid long retries."""
    if vars(arguments).get("hw_hub_probed"):  # Both ways to an engine's configuration come here.
        return
    vars(arguments)["hw_hub_probed"] = True
    draft = (arguments.speculative_config or {}).get("model")
    names = map(str, filter(None, (arguments.model, arguments.tokenizer, draft)))
    caches = [constants.HF_HUB_CACHE, *filter(None, [arguments.download_dir])]
    cached = next(filter(None, (_cached_repository(name, caches) for name in names)), None)
    if cached and not hub.is_offline_mode() and not _answers(cached):
        logger.warning(
            "%s cannot be reached, so models come from the cache until a restart.",
            constants.ENDPOINT,
        )
        constants.HF_HUB_OFFLINE = True
        os.environ["HF_HUB_OFFLINE"] = os.environ[_UNREACHABLE] = "1"


def forget_unreachable() -> None:
    """Undoes `probe_for`, so that the program's next engine tries the hub again."""
    if os.environ.pop(_UNREACHABLE, None):
        constants.HF_HUB_OFFLINE = False
        os.environ.pop("HF_HUB_OFFLINE", None)


def _snapshot(repository: str, **options: str | None) -> Path:
    return Path(
        hub.snapshot_download(repository, ignore_patterns="*", local_files_only=True, **options)  # type: ignore[call-overload]
    )


def folder_with_weights(name: str, revision: str | None, cache: str | None) -> str | None:
    """Returns the folder of a model's safetensors if they are on this machine. It fetches none."""
    with suppress(OSError, ValueError):  # It is not cached, or is no repository's name.
        is_local = os.path.isdir(name)
        folder = Path(name) if is_local else _snapshot(name, revision=revision, cache_dir=cache)
        if any(folder.glob("*.safetensors")):
            return str(folder)
    return None


def cached_files(repository: str, **options: str | None) -> list[str]:
    """Lists a repository's cached files. `options` go to the hub's `snapshot_download`."""
    folder = _snapshot(repository, **options)
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
