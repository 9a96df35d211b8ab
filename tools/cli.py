"""Parses the command line. Each subcommand imports what is slow only when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from hw_plugin import Refusal

from . import bench, doctor, patches, proxy, quantize, serve


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hw-plugin", description="Tools of vllm-hw-plugin.")
    parser.add_argument("--version", action="version", version=metadata.version("vllm-hw-plugin"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, doctor, patches, bench, quantize, proxy):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    # vLLM logs to standard output, which is for our results.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    if arguments.run is not serve.run:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        return arguments.run(arguments)
    except Refusal as refusal:
        print(f"hw-plugin: {refusal}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
