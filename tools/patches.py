"""List the hijacks, with their real states."""

import argparse
import contextlib
import json
import os
import re
import textwrap
from collections.abc import Iterable
from typing import Any

import requests

import hijacks
from hijacks.registry import Hijack, HijackError, State
from hw_plugin import Refusal
from hw_plugin.startup import activation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print a list of objects")
    output.add_argument("--markdown", action="store_true", help="print the manual's table")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 if a hijack or a feature does not fit the installed vLLM",
    )
    parser.add_argument("--url", help="ask a server started with VLLM_PLUGINS=hw_plugin")
    parser.add_argument("--api-key", help="for --url; the default is VLLM_API_KEY")


def _by_owner(paths: Iterable[str]) -> list[str]:
    """Folds the targets in one class into module:Class.{a, b}."""
    names: dict[str, list[str]] = {}
    for path in paths:
        owner, name = re.fullmatch(r"(.*[.:])(\w+)", path).groups()  # type: ignore[union-attr]
        names.setdefault(owner, []).append(name)
    return [
        owner + (f"{{{', '.join(group)}}}" if len(group) > 1 else group[0])
        for owner, group in names.items()
    ]


def _markdown() -> str:
    rows = ["| Hijack and switch | Does | Why | Retire when | Targets |", "|---|---|---|---|---|"]
    for hijack in hijacks.declared():
        targets = "<br>".join(f"`{path}`" for path in _by_owner(t.path for t in hijack.targets))
        cells = hijack.summary, hijack.reason, hijack.retire_when, targets
        rows.append(f"| `{hijack.name}`<br>`{hijack.toggle}` | {' | '.join(cells)} |")
    return "\n".join(rows)


def _try(hijack: Hijack, check: bool) -> dict[str, Any]:
    decision = activation.decide()
    if decision.active or check:
        with contextlib.suppress(HijackError):  # The state tells.
            hijack.install()
            hijack.import_targets()
    if decision.active or hijack.state is State.FAILED:
        return hijack.describe()
    hijack.undo()
    return hijack.describe() | {"detail": f"The platform is not active: {decision.reason}."}


def _text(entry: dict[str, Any]) -> str:
    fields = [
        ("", entry["summary"]),
        ("note", entry["detail"]),
        ("switch", entry["toggle"]),
        *(("target", target) for target in _by_owner(entry["targets"])),
        *(("relies on", name) for name in _by_owner(entry["relies_on"])),
        ("why", entry["reason"]),
        ("retire when", entry["retire_when"]),
    ]
    lines = [
        textwrap.fill(
            text,
            100,
            initial_indent=f"  {label:<13}" if label else "  ",
            subsequent_indent=" " * (15 if label else 2),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in fields
        if text
    ]
    return "\n".join([f"{entry['name']}: {entry['state']}", *lines])


def _fetch(url: str, key: str | None) -> list[dict[str, Any]]:
    url = url.strip().rstrip("/").removesuffix("/v1")
    address = f"{url if '://' in url else f'http://{url}'}/v1/hw_plugin/patches"
    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
    remedies = {
        401: "Give its key with --api-key.",
        404: "Start it with VLLM_PLUGINS=hw_plugin.",
    }
    try:
        reply = requests.get(address, headers=headers, timeout=120)
        if reply.status_code in remedies:
            raise Refusal(f"{address} answered {reply.status_code}. {remedies[reply.status_code]}")
        reply.raise_for_status()
        return reply.json()
    except requests.RequestException as error:
        raise Refusal(f"Cannot read {address}: {error}") from error


def _live(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    processes = _fetch(arguments.url, arguments.api_key or os.environ.get("VLLM_API_KEY"))
    lines = []
    for process in processes:
        lines.append(f"{process['process']} (pid {process['pid']})")
        lines += (
            "  {name:<20}{state:<13}{detail}".format(**e).rstrip() for e in process["hijacks"]
        )
    print(json.dumps(processes, indent=2) if arguments.json else "\n".join(lines))
    return [entry for process in processes for entry in process["hijacks"]]


def _drifted_features() -> list[dict[str, Any]]:
    """Returns hijack-table rows for the features with no hijack whose vLLM names have gone."""
    from hw_plugin.catalog import FEATURES

    blank = dict.fromkeys(("toggle", "summary", "reason", "retire_when"), "")
    return [
        blank
        | {
            "name": feature.name,
            "state": State.FAILED.value,
            "targets": [],
            "relies_on": [],
            "detail": f"{'; '.join(drift)}.",
        }
        for feature in FEATURES
        if (drift := feature.drift())
    ]


def _of_other_packages() -> list[dict[str, Any]]:
    """Has the other plugins install their hijacks, as in a server, and returns their rows."""
    from vllm.plugins import DEFAULT_PLUGINS_GROUP, load_plugins_by_group

    known = {*hijacks.of_other_packages()}
    for name, install in load_plugins_by_group(DEFAULT_PLUGINS_GROUP).items():
        if name != "hw_plugin":
            with contextlib.suppress(HijackError):  # The state tells.
                install()
    others = [hijack for hijack in hijacks.of_other_packages() if hijack not in known]
    for hijack in others:
        hijack.drift()  # It imports the targets.
    return [hijack.describe() for hijack in others]


def _local(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    activation.any_vllm_version.set(True)
    hijacks.declared().check_switches()
    entries = [_try(hijack, arguments.check) for hijack in hijacks.declared()]
    entries += _of_other_packages()
    if arguments.check:
        entries += _drifted_features()
    print(json.dumps(entries, indent=2) if arguments.json else "\n\n".join(map(_text, entries)))
    return entries


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        print(_markdown())
        return 0
    entries = _live(arguments) if arguments.url else _local(arguments)
    return int(arguments.check and any(entry["state"] == State.FAILED for entry in entries))
