"""The flags of `vllm serve` whose defaults differ here."""

from argparse import ArgumentParser


def report_cached_tokens(parser: ArgumentParser) -> None:
    for action in parser._actions:
        if action.dest == "enable_prompt_tokens_details":
            action.default = True
        # Each command has a parser of its own.
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            if isinstance(command, ArgumentParser):
                report_cached_tokens(command)
