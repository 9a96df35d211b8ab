"""Turns a model's entry into the flags of `vllm serve`, with vLLM's own parser."""

import functools
import tempfile
from argparse import Namespace
from typing import NoReturn

import yaml  # type: ignore[import-untyped]
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hw_plugin import Refusal

from .catalogue import Model

# These would open a way around the front, or change what only the front does.
_OF_THE_FRONT = (
    *("host", "port", "uds", "api_key", "root_path", "grpc", "headless"),
    *("ssl_", "allowed_origins", "data_parallel_multi_port"),
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(message)


@functools.cache
def _parser() -> FlexibleArgumentParser:
    made = _Parser(prog="vllm")
    ServeSubcommand().subparser_init(made.add_subparsers(dest="subparser"))
    return made


@functools.cache
def defaults() -> Namespace:
    return _parser().parse_args(["serve"])


def parse(model: Model) -> Namespace:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(model.flags, file)
        file.flush()
        flags = _parser().parse_args(["serve", model.source, "--config", file.name])
    for name, default in vars(defaults()).items():
        if name.startswith(_OF_THE_FRONT) and getattr(flags, name) != default:
            raise Refusal(f"--{name.replace('_', '-')} cannot be set for one model. Remove it")
    # vLLM passes over a switch that is false, even if it has no such switch.
    for name in (name for name, value in model.flags.items() if value is False):
        if not hasattr(flags, name.replace("-", "_")):
            raise Refusal(f"unrecognized arguments: --{name}")
    flags.served_model_name = model.names
    return flags
