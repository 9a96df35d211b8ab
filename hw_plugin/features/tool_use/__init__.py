"""Tools and reasoning with no flag: what a chat template writes, and which parsers read it."""

from types import ModuleType

from hw_plugin.config.features import OPTIONAL_REASONING, Feature


def _add_reasoning_parser(module: ModuleType) -> None:
    module.ReasoningParserManager.register_lazy_module(
        OPTIONAL_REASONING,
        "hw_plugin.features.tool_use.optional_reasoning",
        "OptionalReasoningParser",
    )


TOOL_USE = Feature("tools and reasoning", on_import={"vllm.reasoning": _add_reasoning_parser})
