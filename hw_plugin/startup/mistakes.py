"""Turns the errors that a user's mistake causes at start-up into their cause and its remedy."""

import difflib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from hw_plugin import Refusal

_OTHER_MODEL = "Choose a family that docs/support.md lists."
_FULL = "No space left on device|Disk quota exceeded|No usable temporary directory"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _invalid(error: ValidationError) -> str:
    text = "\n".join(
        str(found["ctx"]["error"])
        if found["type"] == "value_error"
        else f"{'.'.join(map(str, found['loc']))}: {found['msg']}"
        for found in error.errors()
    )
    if unknown := re.match(r"Model architectures \[(.*?)\] are not supported for now", text):
        return f"vllm-hw-plugin cannot run the architecture {unknown[1]}. {_OTHER_MODEL}"
    if broken := re.match(r"Model architectures \[(.*?)\] failed to be inspected", text):
        what = f"the architecture {broken[1]}, whose class cannot be imported here"
        return f"vllm-hw-plugin cannot run {what}. The log above has the cause. {_OTHER_MODEL}"
    if folder := re.match(r"Invalid repository ID or local directory specified: ('.*')", text):
        return f"{folder[1]} has no config.json. Name a model's folder, or a GGUF file."
    return text


def _of_hub(error: BaseException, model: str) -> str | None:
    from huggingface_hub import constants, errors, is_offline_mode

    # The failure may be about a tokenizer, an adapter or a draft model.
    repository = getattr(error, "repo_id", None) or (None if os.path.exists(model) else model)
    name, hub = repr(repository) if repository else "A name among the flags", constants.ENDPOINT
    log_in = "and log in with `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Ask for access on its page at {hub}, {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no such revision. Check --revision."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
        return (
            f"{name} is not a folder, and {hub} has no such repository that you may read. Check "
            f"its spelling. If it is private, get access {log_in}"
        )
    if isinstance(error, errors.HFValidationError):
        return f"That is neither a folder nor a repository's name. {error}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        why = "HF_HUB_OFFLINE is set" if is_offline_mode() else f"{hub} cannot be reached"
        return (
            f"{name} is not a folder and not all in the cache, and {why}. Check its spelling, or "
            "download it first with `hf download`."
        )
    return None


def _of_machine(error: BaseException) -> str | None:
    # Downloads fail in Rust, whose errors have only their text.
    if re.search(_FULL, str(error)):
        return (
            f"A disk is full: {str(error).strip()}. Free some space, or point HF_HOME (for models) "
            "or TMPDIR at a disk that has some."
        )
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return "Another program has the server's address. Stop it, or pass another --port."
    return None


def _of_weights(error: BaseException) -> str | None:
    if found := re.match(r"There is no module or parameter named ('.*?') in (\w+)", str(error)):
        return (
            f"vllm-hw-plugin cannot run this checkpoint: it has weights for {found[1]}, which "
            f"vLLM's {found[2]} lacks. {_OTHER_MODEL}"
        )
    return None


def of_small_cache(length: int | str, fitting: int | str | None) -> str:
    """Returns the message for a KV cache that holds `fitting` tokens of the `length` asked for."""
    more = "--kv-cache-memory-bytes, or drop the option that sets the cache's size."
    if not fitting:
        return f"The KV cache is too small for any request. Raise {more}"
    return (
        f"The KV cache holds about {fitting} tokens, and one request may have {length}. "
        f"Pass --max-model-len {fitting} or less, raise {more}"
    )


def _of_cache(error: BaseException) -> str | None:
    """Rewords vLLM's error for a small KV cache. Only vLLM knows the need after padding layers."""
    if re.match("No available memory for the cache blocks|Cannot auto-fit", text := str(error)):
        return of_small_cache(0, None)
    if length := re.match(r"To serve at least one request with .*? \((\d+)\)", text):
        fitting = re.search(r"estimated maximum model length is (\d+)", text)
        return of_small_cache(length[1], fitting and fitting[1])
    return None


def explain(error: BaseException, model: str = "") -> str | None:
    """Returns a known mistake's cause and remedy, or None if the error needs its traceback."""
    chain = [*_chain(error)]
    if refusal := next((each for each in chain if isinstance(each, Refusal)), None):
        return str(refusal)
    # Libraries wrap the telling error in vaguer ones, so the innermost comes first.
    for each in reversed(chain):
        if (
            found := _of_machine(each)
            or _of_hub(each, model)
            or _of_weights(each)
            or _of_cache(each)
        ):
            return found
    return next((_invalid(each) for each in chain if isinstance(each, ValidationError)), None)


def in_brief(error: BaseException, model: str = "") -> str | None:
    """Returns what `explain` does, or None if the user's log level asks for every traceback."""
    wants_traceback = os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"
    return None if wants_traceback else explain(error, model)


def check_exists(model: str) -> None:
    """Refuses a path that does not exist, which vLLM would call a malformed repository name."""
    from hw_plugin.formats.gguf import locate  # It has its own checks.

    path = Path(os.path.expanduser(model))
    if ":" in model or locate.is_gguf(model) or os.path.exists(path):
        return
    if model.startswith(("/", "./", "../", "~")) or model.count("/") > 1:
        missing = next(x for x in reversed([path, *path.parents]) if not os.path.exists(x))
        others = [other.name for other in missing.parent.glob("*")]
        hint = "Check its spelling."
        for close in difflib.get_close_matches(missing.name, others, 1, 0.7):
            hint = f"Did you mean {str(missing.with_name(close) / path.relative_to(missing))!r}?"
        raise Refusal(f"There is no file or folder {model!r}. {hint}")


def of_address(error: Exception, host: str, port: int) -> Refusal:
    remedies = {
        errno.EADDRINUSE: "Stop the program that has that port, or pass another --port",
        errno.EACCES: "Pass a --port from 1024 up",
    }
    remedy = remedies.get(getattr(error, "errno", 0), "Check --host and --port")
    cause = getattr(error, "strerror", None) or error
    return Refusal(f"The server cannot listen on {host or '0.0.0.0'}:{port}: {cause}. {remedy}.")
