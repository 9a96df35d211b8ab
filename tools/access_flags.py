"""The flag for web pages that `hw-plugin serve` and `hw-plugin proxy` share with `vllm serve`."""

import argparse
import json


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text  # `Origins` refuses it, and shows the form.


def add_allowed_origins(parser: argparse.ArgumentParser) -> None:
    meaning = """the web pages that may call it, as '["https://example.com"]' (default: none)"""
    parser.add_argument("--allowed-origins", type=_json, default=[], metavar="JSON", help=meaning)
