"""Makes vLLM's stream of a transcript readable by OpenAI's clients as well.

The two formats share no field but `usage`, so each event carries both.
"""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

DONE = "data: [DONE]\n\n"


def line(event: dict[str, Any]) -> str:
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n"


async def with_openai_fields(lines: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Yields each event as a `transcript.text.delta`, and ends with a `transcript.text.done`."""
    pieces: list[str] = []
    last: dict[str, Any] = {}
    async with aclosing(lines):
        async for each in lines:
            if each == DONE:
                continue
            event = json.loads(each.removeprefix("data: "))
            # Some of vLLM's clients read the first choice of any event that has no usage.
            last = event | {"choices": [{"delta": {"content": ""}}]}
            if "error" in event:
                yield each
            elif not event["choices"]:
                last = event
            else:
                pieces.append(event["choices"][0]["delta"]["content"])
                yield line(event | {"type": "transcript.text.delta", "delta": pieces[-1]})
    if "error" not in last:
        if usage := last.get("usage"):
            counts = usage["prompt_tokens"], usage["completion_tokens"]
            usage.update(type="tokens", input_tokens=counts[0], output_tokens=counts[1])
        yield line(last | {"type": "transcript.text.done", "text": "".join(pieces)})
    yield DONE
