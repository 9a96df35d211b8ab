"""Tool loops on a real model, through the providers' own clients, with no flag."""

import json

import anthropic
import openai
import pytest
import requests

from hw_plugin.features.tool_use.reading import Reader
from hw_plugin.features.tool_use.sample import Reply
from tests.engine import llama_cpp, tiny
from tests.engine.chat_formats import FORMATS, harmony_tokenizer
from tests.engine.http import alarms, post
from tests.engine.parity import SMOL
from tests.engine.servers import launch
from tests.engine.test_tool_formats import HARD, chosen, template_of

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
FUNCTION = TOOL | {"parameters": SCHEMA}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = '{"temperature": "17 degrees", "sky": "cloudy"}'
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def granite():
    with launch(GRANITE) as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture
def client(granite):
    return openai.OpenAI(base_url=f"{granite.url}/v1", api_key="none", max_retries=0)


def test_the_summary_and_the_index_say_what_is_served(granite):
    assert "tools     read by granite" in granite.log.read_text()
    assert not alarms(granite)
    index = requests.get(granite.url, timeout=60).json()
    assert (index["models"], index["tasks"]) == ([GRANITE], ["generate"])
    assert {"POST /v1/messages", "POST /v1/responses", "GET /v1/models"} <= {*index["routes"]}


@streamed_or_not
def test_chat(client, granite, stream):
    tools = [{"type": "function", "function": FUNCTION}]

    def ask(messages):
        options = {"model": GRANITE, "messages": messages, "tools": tools, "temperature": 0}
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    first = ask([QUESTION])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    messages = [QUESTION, first.message.model_dump(exclude_none=True), result]
    assert "17" in ask(messages).message.content
    tokens = post(granite.url, "/tokenize", messages=messages, tools=tools).json()["tokens"]
    prompt = post(granite.url, "/detokenize", tokens=tokens).json()["prompt"]
    assert '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Paris"}}]' in prompt


@streamed_or_not
def test_responses(client, stream):
    def ask(**options):
        options |= {"model": GRANITE, "tools": [{"type": "function"} | FUNCTION], "temperature": 0}
        reply = client.responses.create(**options, stream=stream)
        return [*reply][-1].response if stream else reply

    first = ask(input=QUESTION["content"])
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask(input=[result], previous_response_id=first.id)
    assert "17" in second.output_text
    assert second.previous_response_id == first.id
    resent = ask(input=[QUESTION, call.model_dump(exclude_none=True), result], store=False)
    assert resent.output_text == second.output_text
    assert resent.usage.input_tokens == second.usage.input_tokens
    third = ask(input="Thanks.", previous_response_id=second.id, max_output_tokens=1)
    assert third.usage.input_tokens > second.usage.total_tokens
    assert client.responses.retrieve(second.id).output_text == second.output_text
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(resent.id)


def test_a_client_cannot_choose_or_overwrite_a_stored_id(client):
    def ask(text, **more):
        return client.responses.create(model=GRANITE, input=text, max_output_tokens=4, **more)

    theirs = ask("Say yes.")
    assert len(theirs.id) >= 48
    assert ask("Say no.", extra_body={"request_id": theirs.id}).id == theirs.id
    assert client.responses.retrieve(theirs.id).output_text == theirs.output_text
    mine = ask("Hello.", store=True, extra_body={"request_id": "mine"})
    assert client.responses.retrieve(mine.id).output_text == mine.output_text
    with pytest.raises(openai.NotFoundError):
        ask("Go on.", previous_response_id="mine")


@streamed_or_not
def test_anthropic(granite, stream):
    client = anthropic.Anthropic(base_url=granite.url, api_key="none", max_retries=0)

    def ask(messages):
        options = {"model": GRANITE, "max_tokens": 100, "messages": messages}
        options |= {"tools": [TOOL | {"input_schema": SCHEMA}], "extra_body": {"temperature": 0}}
        if not stream:
            return client.messages.create(**options)
        with client.messages.stream(**options) as events:
            return events.get_final_message()

    first = ask([QUESTION])
    (call,) = (block for block in first.content if block.type == "tool_use")
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert "17" in ask([QUESTION, *turns]).content[0].text


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_too_many_stop_strings(granite, route):
    stops = [str(number) for number in range(99)]
    body = {"input": "Hi"} if "resp" in route else {"messages": [QUESTION], "max_tokens": 1}
    body["stop_sequences" if "mess" in route else "stop"] = stops
    reply = post(granite.url, route, model=GRANITE, **body)
    assert reply.status_code == 400
    assert "at most" in reply.text
    assert "valid string" not in reply.text


def with_tools(url, model=SMOL):
    asked = {"model": model, "messages": [QUESTION], "max_tokens": 4}
    return [
        post(
            url, "/v1/chat/completions", **asked, tools=[{"type": "function", "function": FUNCTION}]
        ),
        post(url, "/v1/messages", **asked, tools=[TOOL | {"input_schema": SCHEMA}]),
        post(
            url,
            "/v1/responses",
            input="Hi",
            max_output_tokens=4,
            tools=[{"type": "function"} | FUNCTION],
        ),
    ]


@pytest.mark.full
def test_a_model_without_tools_refuses_them_and_its_processes_share_responses():
    with launch(SMOL, "--api-server-count", "2") as server:
        server.wait_until_healthy()
        for reply in with_tools(server.url):
            assert reply.status_code == 400
            assert "no place for tools" in reply.text
        # The process with the fewest connections takes the next, so each open one turns the choice.
        sessions, last, lengths = [requests.Session() for _ in range(6)], None, []
        for session in sessions:
            body = {"input": "Hi", "max_output_tokens": 2, "previous_response_id": last}
            reply = session.post(f"{server.url}/v1/responses", json=body, timeout=90).json()
            last = reply["id"]
            lengths.append(reply["usage"]["input_tokens"])
        assert lengths == sorted({*lengths})


def test_without_the_hijacks_there_is_no_index_and_no_previous_response():
    env = {f"HW_PLUGIN_HIJACK_{name}": "0" for name in ("STORED_RESPONSES", "INDEX_ROUTE")}
    with launch(SMOL, env=env) as server:
        server.wait_until_healthy()
        assert requests.get(server.url, timeout=60).status_code == 404
        first = post(server.url, "/v1/responses", input="Hi", max_output_tokens=1).json()
        second = post(server.url, "/v1/responses", input="Hi", previous_response_id=first["id"])
        assert second.status_code == 404


def test_a_chosen_reasoning_parser_holds_a_grammar_back_only_in_a_chat(tmp_path):
    FORMATS["qwen3-thinking"].save(tmp_path)
    tiny.save(tmp_path, "llama", vocab_size=50000, max_position_embeddings=512)
    with launch(str(tmp_path)) as server:
        server.wait_until_healthy()
        asked = {"structured_outputs": {"choice": ["dry", "wet"]}, "max_tokens": 8, "seed": 0}
        raw = post(server.url, prompt="It is", n=2, **asked).json()["choices"]
        assert {choice["text"] for choice in raw} <= {"dry", "wet"}
        (chat,) = post(server.url, "/v1/chat/completions", messages=[QUESTION], **asked).json()[
            "choices"
        ]
        assert chat["message"]["reasoning"]
        assert not chat["message"]["content"]


def test_a_model_that_may_not_reason_is_read_either_way(tmp_path):
    FORMATS["qwen3-instruct"].save(tmp_path)
    tiny.save(tmp_path, "llama", vocab_size=50000, max_position_embeddings=512)
    with launch(str(tmp_path)) as server:
        server.wait_until_healthy()
        # A grammar applies from the first token, so it can put words in a random model's mouth.
        for text, expected in {
            "<think>Wet. Cold.</think>Dry. Warm.": ("Wet. Cold.", "Dry"),
            "Dry. Warm.": (None, "Dry"),
        }.items():
            asked = {"structured_outputs": {"choice": [text]}, "stop": ["."], "max_tokens": 60}
            reply = post(server.url, "/v1/chat/completions", messages=[QUESTION], **asked)
            message = reply.json()["choices"][0]["message"]
            assert (message["reasoning"], message["content"]) == expected


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    ids = {"bos_token_id": 199998, "eos_token_id": 200002, "pad_token_id": 199999}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": 201088}
    tiny.save(folder, "gpt_oss", max_position_embeddings=1024, **ids, **sizes)
    harmony_tokenizer().save_pretrained(folder)
    return folder


def test_gpt_oss_format(gpt_oss):
    config, parsers = chosen(gpt_oss)
    assert parsers == ("openai", "openai_gptoss")
    template = template_of(config)
    for reply in (Reply("Hm.", "Dry."), Reply("Hm.", calls=(HARD,))):
        reader, output = Reader(template, *parsers, {}), template.output_for(reply, {})
        assert reader.whole(output) == reader.streamed(output, 3) == reply


@pytest.mark.full
@pytest.mark.parametrize("as_gguf", [False, True])
def test_gpt_oss_chats_with_no_network(gpt_oss, tmp_path, as_gguf):
    model = tmp_path / "gpt-oss.gguf" if as_gguf else gpt_oss
    if as_gguf:
        llama_cpp.convert((gpt_oss, model, "--outtype", "f32"))
    nowhere = "http://127.0.0.1:9"
    env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "HF_ENDPOINT"), nowhere)
    with launch(str(model), env=env) as server:
        server.wait_until_healthy()
        # Random weights say nothing in Harmony's format, so a grammar makes them.
        asked = {
            "messages": [QUESTION],
            "max_tokens": 20,
            "response_format": {"type": "json_object"},
        }
        message = post(server.url, "/v1/chat/completions", **asked).json()["choices"][0]["message"]
        assert message["reasoning"] or message["content"]
        assert [each.status_code for each in with_tools(server.url, str(model))] == [200] * 3
        turns = [QUESTION, {"role": "assistant", "content": "Mild and dry. " * 20}] * 30
        asked = {"input": [*turns, QUESTION], "truncation": "auto", "max_output_tokens": 4}
        usage = post(server.url, "/v1/responses", **asked).json()["usage"]
        assert 400 < usage["input_tokens"] <= 1020
