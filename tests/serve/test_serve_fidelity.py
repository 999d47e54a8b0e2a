"""The server passes on what it is given, in both directions."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest
import torch
from transformers import AutoTokenizer

from localrl.chat.format import ChatFormat
from localrl.data.demand import Predictor
from localrl.harness.experience import Experience
from localrl.recipe.loading import resolve
from localrl.runs.redaction import Redactor
from localrl.sampling.decode import Decoder, decode_step
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler
from localrl.serve.client import ClientEnv
from localrl.serve.local import BatchingSampler, LocalModel
from localrl.serve.requests import Request, checked
from localrl.serve.router import PoolModel, Router
from localrl.serve.service import Service
from tests.support.serving import BASH, in_turn, log_lines, said, served, served_script

both_ways = pytest.mark.parametrize("stream", [False, True])
LIMITS = ("max_tokens", "max_completion_tokens")
USER = {"role": "user", "content": "Go."}
LIKE_CALLS = [
    "Qwen writes <tool_call> before a call, and </tool_call> after it.",
    '{"name": "Ada", "parameters": {"age": 36}}',
    'Like so:\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>\nThat is all.',
]


def whole(server, stream, **fields):
    """The text, the refusal and the finish reason, read without the client's helper, which raises on some."""
    reply = server.client.chat.completions.create(model="x", messages=[USER], stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    texts = ("".join(getattr(part, name) or "" for part in parts) for name in ("content", "refusal"))
    return *texts, choices[-1].finish_reason


@both_ways
def test_a_required_call_that_never_comes_is_an_error(stream):
    with served_script(lambda request: said("No need.")) as server, pytest.raises(openai.APIStatusError) as failure:
        server.ask("Go.", stream, tools=[BASH], tool_choice="required")
    assert (failure.value.status_code, failure.value.code) == (502, "no_valid_call")


@both_ways
def test_failed_attempts_are_not_joined(stream):
    wrong = [said(f"Attempt {number}.", ("rm", {})) for number in range(3)]
    with served_script(in_turn(*wrong, said("Done."))) as server:
        assert whole(server, stream, tools=[BASH]) == ("Attempt 0.\n\nDone.", "", "stop")
    with served_script(lambda request: said("", ("rm", {}))) as server, pytest.raises(openai.APIError, match="valid"):
        server.ask("Go.", stream, tools=[BASH])


def test_text_that_looks_like_a_call_is_passed_on_whole_unless_it_names_a_tool():
    with served_script(in_turn(*(said(text) for text in LIKE_CALLS for _ in range(2)))) as server:
        for text in LIKE_CALLS:
            assert whole(server, False) == whole(server, True) == (text, "", "stop")
    with served_script(in_turn(said('<tool_call>{"name": "note", "argu'), said(LIKE_CALLS[0]))) as server:
        assert whole(server, False, tools=[BASH])[0] == LIKE_CALLS[0]


@contextmanager
def local_service(folder, text):
    """A real tokenizer and template, with a sampler that always writes `text`."""
    chat = ChatFormat(AutoTokenizer.from_pretrained(folder), tools=True)

    class Fixed(Sampler):
        def advance(self, prompts, decoding):
            return [Sample(chat.encode(text + chat.end_of_turn)) for _ in prompts]

    model = {"name": str(folder), "max_length": 8192}
    recipe = resolve({"model": model, "agent": {"actions": "tools"}, "serve": {}}, [])
    with closing(BatchingSampler(Fixed(), 1)) as sampler:
        agent = LocalModel(sampler, chat, recipe.agent, recipe.model.max_length, 0)
        router = Router([PoolModel("localrl", 1, agent)], Predictor.load(None))
        yield Service(recipe, ClientEnv(), router, Experience(), Redactor())


@pytest.mark.parametrize("text", LIKE_CALLS)
def test_a_local_models_example_of_a_call_is_text_to_a_client_with_no_tools(apprentice, text):
    with local_service(apprentice, text) as service:
        reply = service.reply(checked(Request, {"messages": [USER]}))
    assert (reply.message["content"], reply.hidden_steps) == (text, 0)


@both_ways
def test_a_content_filter_ends_the_reply_as_it_did_upstream(stream, tmp_path):
    with served_script(in_turn(said("So far", finish="content_filter")), log=tmp_path) as server:
        assert whole(server, stream, tools=[BASH], tool_choice="required") == ("So far", "", "content_filter")
    assert [(line["finish_reason"], line["learned"]) for line in log_lines(tmp_path)] == [("content_filter", [])]


@both_ways
def test_an_endpoints_refusal_reaches_the_client(stream):
    refusing = (200, {"choices": [{"message": {"content": None, "refusal": "I won't."}, "finish_reason": "stop"}]})
    with served_script(in_turn(refusing, said("Fine."))) as server:
        assert whole(server, stream) == ("", "I won't.", "stop")
        server.ask([USER, {"role": "assistant", "refusal": "I won't."}, USER])
    assert server.requests[-1]["messages"][2]["content"] == "I won't."


def test_content_parts_are_kept_apart_and_a_refusal_is_a_message():
    parts = [{"type": "text", "text": text} for text in ("first", "second")]
    refusals = [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "Never."}]}]
    history = [message for refusal in refusals for message in (USER, {"role": "assistant"} | refusal)]
    with served_script(in_turn(said("Fine."))) as server:
        server.ask([*history, {"role": "user", "content": parts}])
    assert [m["content"] for m in server.requests[0]["messages"][1:]] == [
        "Go.",
        "No.",
        "Go.",
        "Never.",
        "first\nsecond",
    ]


def test_an_endpoint_with_ollamas_rule_gets_the_limit_and_a_temperature():
    def ollama(request):
        return said(json.dumps([request.get("max_tokens"), request.get("temperature", 1)]))

    with served_script(ollama) as server:
        assert whole(server, False, max_completion_tokens=7)[0] == "[7, 0.7]"
        assert whole(server, True, max_tokens=5, temperature=0)[0] == "[5, 0.0]"
    with served_script(ollama, recipe="quickstart") as server:
        assert whole(server, False)[0] == "[10, 0.0]"


@pytest.mark.parametrize("asked", LIMITS)
@pytest.mark.parametrize(("refused", "taken"), [LIMITS, LIMITS[::-1]])
def test_an_endpoint_that_refuses_one_name_of_the_limit_gets_the_other(asked, refused, taken):
    """So does one that takes no temperature, as OpenAI's reasoning models, unless the client asked for one."""

    def strict(request):
        if names := [name for name in (refused, "temperature") if name in request]:
            hint = " Use 'max_completion_tokens' instead." * (names[0] == "max_tokens")
            return 400, {"error": {"message": f"Unsupported parameter: '{names[0]}'.{hint}"}}
        return said(str(request[taken]))

    with served_script(strict) as server:
        assert whole(server, False, **{asked: 7})[0] == "7"
        with pytest.raises(openai.BadRequestError, match="temperature"):
            server.ask("Go.", temperature=0.2)


def test_a_limit_that_is_too_high_is_the_clients_error_and_changes_nothing():
    too_high = (400, {"error": {"message": "'max_tokens' or 'max_completion_tokens' is too large"}})
    with served_script(in_turn(too_high, said("Fine."))) as server:
        with pytest.raises(openai.BadRequestError, match="too large"):
            server.ask("Go.", max_tokens=10**9)
        server.ask("Go.", max_tokens=5)
    assert server.requests[-1]["max_tokens"] == 5


def test_a_temperature_next_to_zero_is_greedy_and_a_vast_one_is_uniform():
    def drawn(temperature):
        decoders = [Decoder(Prompt([0], seed)) for seed in range(40)]
        logits = torch.tensor([[1.0, 30.0, 2.0, -torch.inf]])
        decode_step(decoders, logits, Decoding(temperature, 1, frozenset()), rows=[0] * 40)
        return {decoder.sample.ids[0] for decoder in decoders}

    assert (drawn(1e-40), drawn(1e300)) == ({1}, {0, 1, 2})


def test_a_local_model_serves_a_tiny_temperature_and_refuses_7_mb_before_tokenizing(apprentice, monkeypatch):
    with served(apprentice, "harness.mode=off", "serve.max_request_mb=8") as server:
        with ThreadPoolExecutor(3) as pool:
            replies = pool.map(lambda one: whole(server, False, temperature=one, max_tokens=4), (1e-40, 0, 0))
            assert len(set(replies)) == 1
        monkeypatch.delattr(ChatFormat, "encode")
        with pytest.raises(openai.BadRequestError, match=r"over [\d,]+ characters") as failure:
            server.ask("word " * 1_400_000)
    assert failure.value.code == "context_length_exceeded"


def test_too_many_messages_tools_or_stops_are_refused_at_a_stated_limit():
    with served_script(in_turn()) as server:
        for name, value in {"messages": [USER] * 10_001, "tools": [BASH] * 1001, "stop": ["a"] * 101}.items():
            with pytest.raises(openai.BadRequestError, match=f"{name}: .*at most {len(value) - 1} "):
                server.client.post("/chat/completions", body={"messages": [USER], name: value}, cast_to=object)


def test_an_endpoint_gets_the_key_that_was_named_for_it(monkeypatch):
    monkeypatch.setenv("INNER", "a-long-key")
    with served_script(lambda request: said("Inner."), key="a-long-key") as inner:
        pool = f"serve.pool.inner={{target: '{inner.address}#localrl', api_key_env: INNER}}"
        with served_script(in_turn(), pool, "harness.mode=off") as server:
            for stream in (False, True):
                assert server.ask("Go.", stream, model="inner").choices[0].message.content == "Inner."


def test_escape_codes_in_an_endpoints_error_do_not_reach_the_terminal(capsys):
    with served_script(in_turn((500, b"down \x1b[2J"))) as server, pytest.raises(openai.InternalServerError):
        server.ask("Go.")
    assert "down \\x1b[2J" in capsys.readouterr().err
