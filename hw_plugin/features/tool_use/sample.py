"""The short conversation with which templates and parsers are tried."""

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

TOOL_NAME = "sample_forecast"
# The number shows whether a parser keeps types.
ARGUMENTS = {"city": "Saint Malo", "days": 3}
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Gives the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "How long."},
            },
            "required": ["city"],
        },
    },
}
QUESTION: Message = {"role": "user", "content": "Will it be dry?"}


def call_id(number: int) -> str:
    """Returns nine letters and digits, which is all that Mistral's templates take."""
    return f"sample{number:03}"


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[tuple[str, Any], ...] = ()  # Each tool's name and arguments.

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call_id(number),
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for number, (name, arguments) in enumerate(self.calls)
            ]
        return message


THOUGHT = "The coast is often wet."
ANSWER = Reply(content="Take an umbrella.")
REASONED = ANSWER._replace(reasoning=THOUGHT)
CALL = Reply(calls=((TOOL_NAME, ARGUMENTS),))
