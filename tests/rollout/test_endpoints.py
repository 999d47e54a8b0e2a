"""What an endpoint is sent, and how its answers are read."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest

from localrl.chat.actions import ActionFormat, InvalidAction
from localrl.data.conversations import from_episode
from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.loading import load_recipe
from localrl.rollout.agents.client import named_endpoint
from localrl.rollout.agents.endpoint import EndpointAgent, scored_agent
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest
from tests.support.families import TOOL, family_chat
from tests.support.playing import Script, call, episode, household_engine, play_one
from tests.support.servers import completion, mock_server
from tests.support.serving import said, served

HELLO = [{"role": "user", "content": "Hello."}]


def answer_of(agent, messages=HELLO, tools=()):
    return agent.reply([CompletionRequest(messages, tools, 0, episode())])[0]


@contextmanager
def endpoint(answer, recipe=None):
    """An agent, and the requests that it sends."""
    requests = []

    def recording(path, body):
        requests.append(json.loads(body))
        return answer(requests[-1])

    with mock_server(recording) as address:
        if recipe:
            yield scored_agent(address, "m", None, recipe.agent, recipe.model.max_length, 0.0), requests
        else:
            yield EndpointAgent(EndpointSettings(base_url=address, model="m")), requests


@pytest.mark.parametrize(("variable", "sent"), [("OWN_KEY", "Bearer named"), (None, "Bearer no-key")])
def test_an_endpoint_gets_only_the_key_that_was_named_for_it(monkeypatch, variable, sent):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer foreign\nX-Team: foreign\nUser-Agent: foreign")
    monkeypatch.setenv("OWN_KEY", "named")
    headers, proxied = [], []

    def answer(path, body):
        return (200, {"data": [{"id": "m"}]}) if path.endswith("/models") else completion("Hi.")

    with (
        mock_server(answer, headers_seen=headers) as address,
        mock_server(answer, headers_seen=proxied) as proxy,
    ):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        assert answer_of(EndpointAgent(named_endpoint(address, None, variable))).message["content"] == "Hi."
    assert [one.get_all("Authorization") for one in headers] == [[sent]] * 2
    assert "foreign" not in "".join(map(str, headers)) and not proxied


@pytest.mark.slow
@pytest.mark.parametrize("scored", [False, True])
def test_two_calls_are_invalid_as_a_local_models_are_and_any_template_can_show_them(scored):
    engine = household_engine({"actions": "tools", "max_invalid": 2})
    twice = said("", ("act", {"command": "go desk"}), ("act", {"command": "go sink"}))
    recipe = load_recipe("quickstart") if scored else None
    with endpoint(lambda request: (200, {"choices": [twice]}), recipe) as (agent, requests):
        played = play_one(engine, agent)
    local = play_one(engine, Script(*(Completion(turn.message) for turn in played.turns)))
    assert (played.ending, len(played.turns[0].message["tool_calls"])) == ("stuck", 2)
    assert [turn.observation for turn in played.turns] == [turn.observation for turn in local.turns]
    assert [message["role"] for message in requests[-1]["messages"][-3:]] == ["assistant", "tool", "tool"]
    assert requests[0].get("parallel_tool_calls") is (None if scored else False)

    recovered = play_one(engine, Script(Completion(played.turns[0].message), call("act", command="go desk")))
    conversation, chat = from_episode(recovered, engine.spec), family_chat("llama3.1")
    ((messages, reply),) = conversation.exchanges
    prompt, target = map(chat.decode, chat.target(messages, reply, conversation.tools))
    assert ("go sink" in prompt, "go sink" in target, "go desk" in target) == (True, False, True)


def test_a_malformed_call_is_no_final_answer():
    choice = said("Looking.", ("look", {}))
    choice["message"]["tool_calls"][0]["function"]["arguments"] = '{"place": '
    with endpoint(lambda request: (200, {"choices": [choice]})) as (agent, _):
        reply = answer_of(agent, tools=[TOOL])
    with pytest.raises(InvalidAction, match="malformed"):
        ActionFormat("tools", [TOOL], final_answer=True).read(reply.message)


@pytest.mark.parametrize("finish", ["stop", "length", "content_filter"])
def test_a_reply_that_the_server_ended_is_not_taken_for_a_whole_one(finish):
    with endpoint(lambda request: (200, {"choices": [said("Answer: 12", finish=finish)]})) as (agent, _):
        assert answer_of(agent).cut_off == (finish != "stop")


@pytest.mark.parametrize("body", [b"<html>", [], {"choices": []}, {"choices": [{}]}, {"choices": [{"message": "Hi"}]}])
def test_what_is_no_chat_completion_is_an_outage(body):
    with endpoint(lambda request: (200, body)) as (agent, _):
        assert answer_of(agent).ending == "failed"


def reasoning_model(request):
    """It refuses what OpenAI's do, one field at a time, and its hidden reasoning counts toward the limit."""
    refusals = {
        "chat_template_kwargs": "Unknown parameter: 'chat_template_kwargs'.",
        "max_tokens": "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support this. Only the default (1) is supported.",
        "reasoning_effort": "Unsupported value: 'reasoning_effort' does not support 'none' with this model.",
    }
    if refused := [text for name, text in refusals.items() if name in request]:
        return 400, {"error": {"message": refused[0]}}
    return 200, {"choices": [said("OK") if request["max_completion_tokens"] > 2000 else said(finish="length")]}


@pytest.mark.parametrize("scored", [False, True])
def test_a_reasoning_model_answers_by_default_and_is_not_refused_twice(scored, capsys):
    with endpoint(reasoning_model, load_recipe("quickstart") if scored else None) as (agent, requests):
        assert answer_of(agent).message["content"] == "OK"
        requests.clear()
        assert not answer_of(agent).cut_off and len(requests) == 1
    assert capsys.readouterr().err.count("refuses a temperature") == 1


def test_a_limit_that_is_only_too_large_is_never_traded_for_one_that_a_server_may_ignore():
    error = {"error": {"message": "'max_tokens' or 'max_completion_tokens' is too large for the context length."}}
    with endpoint(lambda request: (400, error)) as (agent, requests):
        assert answer_of(agent).ending == "out_of_context"
    assert [(request["max_tokens"], request["temperature"]) for request in requests] == [(1024, 0.7)]


def test_a_limit_is_never_dropped_though_an_endpoint_refuses_both_its_names():
    def refusing(request):
        (name,) = request.keys() & {"max_tokens", "max_completion_tokens"}
        return 400, {"error": {"message": f"Unsupported parameter: '{name}'."}}

    with endpoint(refusing) as (agent, requests):
        assert answer_of(agent).ending == "failed"
    assert ["max_tokens" in request for request in requests] == [True, False]


@pytest.fixture(scope="module")
def cramped(ollama, family_export, tmp_path_factory):
    """A model in Ollama with a context of 256 tokens, which never ends a reply by itself."""
    (gguf,) = (family_export("chatml") / "export/gguf").glob("*.gguf")
    path = tmp_path_factory.mktemp("cramped") / "Modelfile"
    template = "{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}assistant:"
    parameters = ("num_ctx 256", "num_thread 1", "repeat_penalty 10")  # Ollama breaks off a reply that repeats itself.
    path.write_text("\nPARAMETER ".join([f"FROM {gguf}", *parameters]) + f'\nTEMPLATE """{template}"""\n')
    ollama.create("cramped", path)
    return SimpleNamespace(base_url=f"{ollama.address}/v1", model="cramped")


def talk(*lengths):
    """A system prompt, and then messages of so many tokens."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": " word" * length} for n, length in enumerate(lengths)]
    return [{"role": "system", "content": "Be brief."}, *turns]


@pytest.mark.parametrize(
    ("messages", "max_tokens", "fits"),
    [(talk(90, 10, 90), 2, True), (talk(150, 10, 150), 2, False), (talk(300), 2, False), (talk(90, 10, 90), 90, False)],
    ids=["fits", "old messages dropped", "one message cut", "shifted by the reply"],
)
def test_no_reply_is_taken_from_a_prompt_that_ollama_shortened(cramped, capsys, messages, max_tokens, fits):
    agent = EndpointAgent(EndpointSettings(**vars(cramped), max_tokens=max_tokens, temperature=0))
    answer = answer_of(agent, messages)
    assert answer.cut_off if fits else isinstance(answer, CompletionError) and answer.ending == "out_of_context"
    assert ("OLLAMA_CONTEXT_LENGTH" in capsys.readouterr().err) != fits
    if fits:  # So Ollama has read the limit and the temperature.
        assert answer_of(agent, messages) == answer


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_the_server_refuses_what_ollama_behind_it_would_shorten(cramped, stream):
    with served(f"{cramped.base_url}#cramped", "harness.mode=off") as server:
        assert server.ask(talk(90, 10, 90), stream=stream, max_tokens=2).choices[0].finish_reason == "length"
        for messages, max_tokens in ((talk(150, 10, 150), 2), (talk(90, 10, 90), 90)):
            with pytest.raises(openai.APIError, match="context length"):
                server.ask(messages, stream=stream, max_tokens=max_tokens)
