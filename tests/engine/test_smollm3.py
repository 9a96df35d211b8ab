"""The real SmolLM3, which reasons and calls tools, through the providers' own clients."""

import json

import openai
import pytest

from tests.engine import parity
from tests.engine.http import assert_scores, post
from tests.engine.parity import REASONER, TEXTS
from tests.engine.servers import launch
from tests.engine.test_agents import FUNCTION, QUESTION, RESULT

SUM = {"role": "user", "content": "What is 2+3?"}
BRIEF = {"role": "system", "content": "Be brief."}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def serve(**options):
    flags = "--max-model-len", "2048", "--kv-cache-memory-bytes", str(1 << 28)
    return launch(REASONER, *flags, **options)


@pytest.fixture(scope="module")
def server():
    with serve() as started:
        started.wait_until_healthy()
        yield started


@pytest.fixture
def chat(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

    def ask(*messages, stream=False, **options):
        options |= {"model": REASONER, "messages": messages, "temperature": 0}
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    return ask


@pytest.mark.full
def test_without_the_hijacks_reasoning_is_taken_for_the_answer():
    names = "REASONING_SWITCH", "STOPS_IN_REASONING"
    with serve(env={f"HW_PLUGIN_HIJACK_{name}": "0" for name in names}) as started:
        started.wait_until_healthy()
        messages = [{"role": "system", "content": "Be brief. /think"}, SUM]

        def ask(**more):
            asked = {"messages": messages, "temperature": 0, "max_tokens": 12} | more
            return post(started.url, "/v1/chat/completions", **asked).json()["choices"][0]

        assert "Okay" in ask(**NO_THINKING)["message"]["content"]
        stopped = ask(stop=["Okay"])
        assert (stopped["finish_reason"], stopped["message"]["content"]) == ("stop", None)


def test_parity(server):
    asked = {"logprobs": 0, "return_token_ids": True, "temperature": 0, "max_tokens": 24}
    choices = post(server.url, prompt=[TEXTS[2], TEXTS[3]], timeout=300, **asked).json()["choices"]
    try:
        assert_scores(*choices, model=REASONER)
    finally:
        parity._reference.cache_clear()


def test_a_tool_loop_with_reasoning(chat):
    options = {"tools": [{"type": "function", "function": FUNCTION}]}
    options["extra_body"] = {"thinking_token_budget": 32}
    first = chat(QUESTION, stream=True, **options)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    assert "Paris" in first.message.reasoning
    assert not (first.message.content or "").strip()
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    # If its reasoning about the result is cut short, the model may call the tool again.
    options["extra_body"] = NO_THINKING
    second = chat(QUESTION, first.message.model_dump(exclude_none=True), result, **options)
    assert "17" in second.message.content
    assert "think>" not in second.message.content


def test_a_schema_gets_an_answer_and_not_endless_whitespace(chat):
    schema = {"type": "object", "properties": {"answer": {"type": "integer"}}}
    schema |= {"required": ["answer"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    reply = chat(BRIEF, SUM, response_format=form, max_tokens=150, extra_body=NO_THINKING)
    assert json.loads(reply.message.content) == {"answer": 5}


def test_a_later_system_message_reaches_the_model(chat):
    note = {"role": "system", "content": "The user's name is Ermengarde."}
    asked = {"role": "user", "content": "What is my name?"}
    reply = chat(BRIEF, asked, note, max_tokens=12, extra_body=NO_THINKING)
    assert "Ermengarde" in reply.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_think_in_the_prompt_overrules_the_switch_and_a_stop_waits_for_the_answer(chat, stream):
    system = {"role": "system", "content": "Be brief. /think"}
    more = NO_THINKING | {"thinking_token_budget": 16}
    reply = chat(system, SUM, stream=stream, stop=["\n", "user"], max_tokens=80, extra_body=more)
    assert "\n" in reply.message.reasoning
    assert reply.finish_reason == "stop"
    answer = reply.message.content.strip()
    assert answer
    assert "\n" not in answer
    assert "think>" not in answer
