"""List the hijacks, with their real states."""

import argparse
import contextlib
import json
import textwrap
from typing import Any

import hijacks
from hijacks import Hijack, HijackError, State
from hw_plugin import activation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print a list of objects")
    output.add_argument("--markdown", action="store_true", help="print the manual's table")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 if a hijack does not fit the installed vLLM, whatever its version",
    )


def _markdown() -> str:
    rows = ["| Hijack and switch | Does | Why | Retire when | Targets |", "|---|---|---|---|---|"]
    for hijack in hijacks.declared():
        targets = "<br>".join(f"`{target.path}`" for target in hijack.targets)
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
        *(("target", target) for target in entry["targets"]),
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
        )
        for label, text in fields
        if text
    ]
    return "\n".join([f"{entry['name']}: {entry['state']}", *lines])


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        print(_markdown())
        return 0
    activation.any_vllm_version.set(True)
    hijacks.declared().check_switches()
    entries = [_try(hijack, arguments.check) for hijack in hijacks.declared()]
    print(json.dumps(entries, indent=2) if arguments.json else "\n\n".join(map(_text, entries)))
    return int(arguments.check and any(entry["state"] == State.FAILED for entry in entries))
