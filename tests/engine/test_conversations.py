"""What agents and their libraries send, to a server whose template is a strict published one."""

import json

import anthropic
import openai
import pytest
import requests

from tests.engine import published_templates
from tests.engine.http import post
from tests.engine.parity import SMOL
from tests.engine.servers import launch

CONTEXT = 1024
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SYSTEM = "You are a careful assistant, and answer in few words."
NO_THINKING = '{"enable_thinking": false}'


def serve(**options):
    template = str(published_templates.folder() / "Qwen3.5-4B.jinja")
    flags = ["--max-model-len", str(CONTEXT), "--chat-template", template, "--block-size", "16"]
    flags += ["--default-chat-template-kwargs", NO_THINKING, "--reasoning-parser", "none"]
    return launch(SMOL, *flags, **options)


@pytest.fixture(scope="module")
def url():
    with serve() as server:
        server.wait_until_healthy()
        yield server.url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def turn(number, words=60):
    text = " ".join(f"item {number * 7 + n}" for n in range(words // 4))
    return {"role": "user", "content": f"Question {number}: {text}"}


def prompt_of(url, **body):
    tokens = post(url, "/tokenize", **body).json()["tokens"]
    return post(url, "/detokenize", tokens=tokens).json()["prompt"]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_reminder_in_every_turn_leaves_the_earlier_ones_cached(url, client, role):
    def ask(messages):
        if role == "developer":
            usage = client.responses.create(
                model=SMOL, instructions=SYSTEM, input=messages, max_output_tokens=1
            ).usage
            return usage.input_tokens, usage.input_tokens_details.cached_tokens
        theirs = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        asked = {"model": SMOL, "system": SYSTEM, "messages": messages, "max_tokens": 1}
        usage = theirs.messages.create(**asked).usage
        cached = usage.cache_read_input_tokens
        return usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0), cached

    messages, before = [], 0
    for number in range(len(role), len(role) + 3):
        messages += [turn(number), {"role": role, "content": f"Reminder {number}: be brief."}]
        tokens, cached = ask(messages)
        assert cached >= before - 32
        messages, before = [*messages, {"role": "assistant", "content": "Noted."}], tokens


def test_two_leading_system_messages(url):
    messages = [{"role": "system", "content": text} for text in ("One.", "Two.")]
    assert "system\nOne.\n\nTwo.<|im_end|>" in prompt_of(url, messages=messages + HI)


def test_a_generous_limit_is_only_an_upper_limit(url, client):
    text = "The quick brown fox jumps over a dog. " * 108
    long = [{"role": "user", "content": text}]
    asked = {"model": SMOL, "logit_bias": {"2": -100}, "temperature": 0}
    for route, body in {
        "/v1/completions": {"prompt": text + "The quick " * 16, "max_tokens": 32000},
        CHAT: {"messages": long, "max_completion_tokens": 2**31},
        "/v1/responses": {"input": text, "max_output_tokens": 32000},
    }.items():
        reply = post(url, route, **asked, **body)
        assert reply.ok, reply.text
        assert reply.json()["usage"]["total_tokens"] == CONTEXT
    reply = post(url, "/v1/messages", model=SMOL, messages=long, max_tokens=32000)
    assert reply.json()["content"][0]["text"]


def test_truncation_drops_whole_turns_in_large_steps_and_leaves_room(url, client):
    messages, usages = [], []
    for number in range(100, 124):
        messages.append(turn(number, 40))
        asked = {"instructions": SYSTEM, "input": messages, "truncation": "auto"}
        reply = client.responses.create(
            model=SMOL, max_output_tokens=300, **asked, extra_body={"stop": [" "]}
        )
        usages.append(reply.usage)
        messages.append({"role": "assistant", "content": "Noted."})
    sizes = [usage.input_tokens for usage in usages]
    assert CONTEXT * 0.6 < max(sizes) <= CONTEXT * 0.75
    cuts = [n for n in range(1, len(sizes)) if sizes[n] <= sizes[n - 1]]
    assert 1 <= len(cuts) <= 3
    for n in {*range(1, len(sizes))} - {*cuts}:
        assert usages[n].input_tokens_details.cached_tokens >= sizes[n - 1] - 32
    system = [{"role": "system", "content": SYSTEM}]
    tails = (system + messages[start:-1] for start in range(0, len(messages), 2))
    assert sizes[-1] in [post(url, "/tokenize", messages=x).json()["count"] for x in tails]
    for off in ("disabled", None):
        assert post(url, "/v1/responses", input=messages, truncation=off).status_code == 400
    alone = post(url, "/v1/responses", input=[turn(0, 2000)], truncation="auto")
    assert (alone.status_code, "maximum context length" in alone.text) == (400, True)


def test_an_item_reference_stands_for_the_stored_item(client):
    def ask(*items, **more):
        return client.responses.create(
            model=SMOL, input=items, max_output_tokens=8, temperature=0, **more
        )

    (item,) = [*ask(*HI, stream=True)][-1].response.output
    whole = ask(*HI, item.model_dump(exclude_none=True), *HI)
    for kind in ({"type": "item_reference"}, {}):
        short = ask(*HI, kind | {"id": item.id}, *HI)
        assert (short.output_text, short.usage.total_tokens) == (
            whole.output_text,
            whole.usage.total_tokens,
        )
    with pytest.raises(openai.NotFoundError, match="no stored item"):
        ask({"type": "item_reference", "id": "msg_gone"}, *HI)


def test_every_text_of_an_assistants_item_reaches_the_model(url):
    def tokens(*texts):
        parts = [{"type": "output_text", "text": text} for text in texts]
        items = [*HI, {"role": "assistant", "content": parts}, *HI]
        return post(url, "/v1/responses", input=items, max_output_tokens=1).json()["usage"][
            "input_tokens"
        ]

    assert tokens("One.", "Two and three.") == tokens("One.\nTwo and three.")


@pytest.mark.parametrize(
    "field",
    [
        {"grammar": 'root ::= "\\"mauve\\""'},
        {"json_schema": {"const": "mauve"}},
        {"guided_json": {"enum": ["mauve"]}},
        {"guided_choice": ['"mauve"']},
        {"guided_regex": '"mauve"'},
    ],
    ids=lambda field: next(iter(field)),
)
def test_other_servers_names_for_a_grammar(url, field):
    assert post(url, prompt="Hi", **field).json()["choices"][0]["text"] == '"mauve"'
    (choice,) = post(url, CHAT, messages=HI, max_tokens=20, **field).json()["choices"]
    assert choice["message"]["content"] == '"mauve"'


def test_other_servers_names_for_a_limit_and_their_neutral_values(url):
    inert = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "cache_prompt": True, "x": None}
    reply = post(url, prompt="Hi", n_predict=40, ignore_eos=True, **inert)
    assert reply.json()["usage"]["completion_tokens"] == 40
    reply = post(url, CHAT, messages=HI, n_predict=5, max_completion_tokens=99, ignore_eos=True)
    assert reply.json()["usage"]["completion_tokens"] == 5


def test_an_empty_schema_asks_for_json(url):
    assert (
        post(url, prompt="Hi", json_schema={}, max_tokens=2).json()["choices"][0]["text"][0] == "{"
    )


@pytest.mark.parametrize(
    "field", [{"think": True}, {"thinking": {"type": "enabled"}}, {"reasoning": {"enabled": True}}]
)
def test_other_servers_switches_for_reasoning(url, field):
    def prompt(**more):
        asked = {"messages": HI, "max_tokens": 1, "return_token_ids": True}
        return post(url, CHAT, **asked, **more).json()["prompt_token_ids"]

    assert prompt(**field) == prompt(chat_template_kwargs={"enable_thinking": True}) != prompt()


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"mirostat": 2}, "`mirostat`"),
        ({"Temprature": 0}, "Did you mean `temperature`"),
        ({"functions": [{"name": "f"}]}, "Did you mean `tools`"),
        ({"grammar": 3}, "`grammar`"),
        ({"n_predict": "many"}, "`n_predict`"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(url, field, message):
    for route, body in {
        CHAT: {"messages": HI},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": HI, "model": SMOL, "max_tokens": 1},
    }.items():
        reply = post(url, route, **body, **field)
        assert (reply.status_code, message in reply.text) == (400, True), reply.text
    assert requests.get(f"{url}/health", timeout=60).ok


def test_what_the_template_or_vllm_would_drop_is_refused(url):
    reply = post(url, CHAT, messages=HI, documents=[{"text": "A fact."}])
    assert (reply.status_code, "no place for documents" in reply.text) == (400, True)
    image = {"type": "input_image", "image_url": "data:,", "detail": "auto"}
    reply = post(url, "/v1/responses", input=[*HI, {"role": "assistant", "content": [image]}, *HI])
    assert (reply.status_code, "only text" in reply.text) == (400, True)
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "document"}]}
    messages = [{"role": "user", "content": [result]}]
    reply = post(url, "/v1/messages", model=SMOL, messages=messages, max_tokens=1)
    assert (reply.status_code, "not 'document'" in reply.text) == (400, True)


SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
TAG = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": SCHEMA}}
# xgrammar does not take this keyword, so vLLM turns to llguidance.
FOR_GUIDANCE = SCHEMA | {"properties": {"a": {"type": "integer", "multipleOf": 7, "enum": [7]}}}


@pytest.mark.parametrize(
    "constraint", [{"json": SCHEMA}, {"structural_tag": json.dumps(TAG)}, {"json": FOR_GUIDANCE}]
)
def test_a_model_that_wants_only_blanks_still_ends_its_json(url, constraint):
    text = with_blanks_favoured(url, constraint)["text"]
    assert [*json.loads(text)] == ["a"]
    assert " " * 8 in text


def with_blanks_favoured(url, constraint):
    (blank,) = post(url, "/tokenize", prompt=" " * 8).json()["tokens"]
    asked = {"logit_bias": {blank: 100}, "max_tokens": 200, "temperature": 0}
    (choice,) = post(url, prompt="Hi", structured_outputs=constraint, **asked).json()["choices"]
    return choice


@pytest.mark.full
def test_without_the_hijacks_input_is_lost_and_blanks_never_end():
    names = "BOUNDED_WHITESPACE", "DROPPED_TURNS", "REQUEST_FIELDS", "SYSTEM_MESSAGES"
    with serve(env={f"HW_PLUGIN_HIJACK_{name}": "0" for name in names}) as server:
        server.wait_until_healthy()
        url = server.url
        assert with_blanks_favoured(url, {"json": SCHEMA})["finish_reason"] == "length"
        reply = post(url, prompt="Hi", grammar='root ::= "mauve"')
        assert "mauve" not in reply.json()["choices"][0]["text"]
        prompt = prompt_of(url, messages=[*HI, {"role": "developer", "content": "Later."}])
        assert prompt.index("Later.") < prompt.index("Hi")
        asked = {"input": [turn(number) for number in range(40)], "truncation": "auto"}
        assert post(url, "/v1/responses", **asked).json()["usage"]["input_tokens"] == CONTEXT - 1
