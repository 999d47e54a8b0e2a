"""Conversations stay apart, and failures end cleanly."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import openai
import pytest

import localrl
from tests.support import commands
from tests.support.serving import (
    BASH,
    events,
    going_on,
    in_turn,
    log_lines,
    said,
    scripted,
    serve_process,
    served,
    served_script,
)

LS = ("bash", {"command": "ls"})


def reporter():
    """Commits to a secret of its own, runs a command, reads its workspace back, and says what it found there."""
    secrets = count()

    def script(request):
        messages = request["messages"]
        match sum(message["role"] == "assistant" for message in messages):
            case 0:
                return said("", ("commit", {"subgoal": f"goal{next(secrets)}"}))
            case 1:
                return said("", LS)
            case 2:
                return said("", ("track", {"query": "ls"}))
            case 3:
                return said("", ("commit", {"subgoal": "end"}))
        return said("|".join(messages[index]["content"] for index in (3, 5, 7, 9)))

    return script


@pytest.mark.slow
@pytest.mark.parametrize("way", ["header", "call ids", "files"])
def test_32_conversations_with_one_opening_stay_apart_and_lose_no_line(tmp_path, way):
    together = threading.Barrier(32)

    def talk(number):
        options = {
            "tools": [BASH],
            "stream": bool(number % 2),
            "conversation": f"n{number}" if way == "header" else None,
        }
        together.wait()
        first = server.ask("The same opening.", **options)
        together.wait()
        return server.ask(going_on("The same opening.", first, f"seen{number}"), **options).choices[0].message.content

    workspace = tmp_path if way == "files" else None
    with (
        served_script(reporter(), log=tmp_path / ".logs", workspace=workspace) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        reports = [report.split("|") for report in pool.map(talk, range(32))]
    assert len({first for first, *_ in reports}) == 32
    for number, (first, result, belief, progress) in enumerate(reports):
        assert progress == f"Done: {first.removeprefix('Now: ')} Now: end."
        assert result == f"seen{number}"
        assert belief == f"bash ls: seen{number}"
    lines = log_lines(tmp_path / ".logs")
    assert (len(lines), len({line["conversation"] for line in lines})) == (64, 32)
    checked = localrl.check_data(tmp_path / ".logs")
    assert (checked["conversations"], checked["replies"], checked["rejected"]) == (32, 32 * 5, [])


def test_a_branch_starts_from_the_state_at_its_fork():
    with served_script(reporter()) as server:
        first = server.ask("Go.", tools=[BASH])
        one, other = (server.ask(going_on("Go.", first, text), tools=[BASH]) for text in ("left", "right"))
    assert other.choices[0].message.content == "Now: goal0.|right|bash ls: right|Done: goal0. Now: end."
    assert first.localrl["conversation"] == one.localrl["conversation"] != other.localrl["conversation"]


def test_a_client_that_shortens_its_history_keeps_its_workspace():
    script = in_turn(
        said("", ("commit", {"subgoal": "one"})),
        said("A"),
        said("B"),
        said("", ("commit", {"subgoal": "two"})),
        said("C"),
    )
    with served_script(script) as server:
        history = going_on("First.", server.ask("First.", conversation="mine"), "Second.")
        history = going_on(history, server.ask(history, conversation="mine"), "Third.")
        server.ask(history[2:], conversation="mine")
    assert server.requests[-1]["messages"][-1]["content"] == "Done: one. Now: two."


def test_a_forgotten_conversation_goes_on_with_what_the_client_has():
    script = in_turn(said("", LS), said("Other."), said("", ("track", {})), said("Done."))
    with served_script(script, "serve.conversations=1") as server:
        first = server.ask("Go.", tools=[BASH])
        server.ask("Another.")
        server.ask(going_on("Go.", first, "a.txt"), tools=[BASH])
    assert "bash ls: a.txt" in server.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("answer", "status", "code"),
    [
        ((500, {"error": {"message": "out of memory"}}), 502, "upstream_error"),
        ((401, {"error": "bad key"}), 502, "upstream_error"),
        ((429, b"slow down"), 429, "upstream_error"),
        ((200, b"<html>"), 502, "upstream_error"),
        ((200, {"choices": []}), 502, "upstream_error"),
        ((400, {"error": {"message": "exceeds the available context size"}}), 400, "context_length_exceeded"),
    ],
)
def test_an_endpoints_failure_is_an_error_in_openais_form_and_a_retry_goes_on(tmp_path, answer, status, code, stream):
    with served_script(in_turn(said("", LS), answer, said("Done.")), log=tmp_path) as server:
        first = server.ask("Go.", tools=[BASH])
        with pytest.raises(openai.APIStatusError) as failure:
            server.ask(going_on("Go.", first, "ok"), stream, tools=[BASH])
        again = server.ask(going_on("Go.", first, "ok"), tools=[BASH])
    assert (failure.value.status_code, failure.value.code) == (status, code)
    assert again.localrl["conversation"] == first.localrl["conversation"]
    assert [line["served"] for line in log_lines(tmp_path)] == ["reply", "error", "reply"]


@pytest.mark.slow
def test_an_endpoint_that_dies_hangs_or_breaks_off():
    released = threading.Event()

    def script(request):
        if request["stream"]:
            return iter(events(said("A long answer"))[:2])
        released.wait(30)
        return said("Late.")

    with scripted(script) as (upstream, _):
        server = (running := served(upstream, "serve.timeout=2")).__enter__()
        with pytest.raises(openai.APIError, match="broke off"):
            server.ask("Go.", stream=True)
        with pytest.raises(openai.InternalServerError, match="in time"):
            server.ask("Go.")
        released.set()
    try:
        with pytest.raises(openai.InternalServerError, match="cannot be reached") as failure:
            server.ask("Go.")
    finally:
        running.__exit__(None, None, None)
    assert set(failure.value.body) == {"message", "type", "param", "code"}
    assert "cannot be reached" in commands.localrl("serve", f"{upstream}#scripted", "--port", 0).stderr


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_the_work(tmp_path, stream):
    asked = threading.Event()

    def endless(request):
        asked.set()
        if request["messages"][-1]["content"] == "Again.":
            return said("Here.")
        return (events(said("abc"))[0] for _ in count()) if stream else said("", ("track", {}))

    body = json.dumps({"messages": [{"role": "user", "content": "Go."}], "stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with served_script(endless, "serve.max_hidden_steps=100000", log=tmp_path) as server:
        with socket.create_connection(("127.0.0.1", httpx.URL(server.address).port)) as client:
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            assert asked.wait(30)
        deadline = time.monotonic() + 60
        while not log_lines(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert server.ask("Again.").choices[0].message.content == "Here."
    assert [line.get("code") for line in log_lines(tmp_path)] == ["client_closed_request", None]


USER = {"role": "user", "content": "Hi."}


@pytest.mark.slow
def test_bad_and_oversized_requests_are_refused_in_openais_form():
    bodies = {
        b"{": "not valid JSON",
        b"[" * 100_000: "not valid JSON",
        b"[]": "JSON object",
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}': "surrogate",
        json.dumps({"messages": []}): "messages",
        json.dumps({"messages": [USER, {"role": "tool", "content": "x"}]}): "no call awaits",
        json.dumps({"messages": [USER, {"role": "assistant", "content": "x"}]}): "must end",
        json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}): "neither text",
        json.dumps({"messages": [USER], "n": 2}): "n:",
        json.dumps({"messages": [USER], "tools": [{"type": "web_search"}]}): "no function name",
        json.dumps({"messages": [USER], "metadata": {"conversation": "../x"}}): "conversation's id",
    }
    with (
        served_script(lambda request: said("Hi."), "serve.max_request_mb=1") as server,
        httpx.Client(trust_env=False) as http,
    ):
        for body, cause in bodies.items():
            response = http.post(f"{server.address}/chat/completions", content=body)
            assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
        assert http.get(f"{server.address}/embeddings").json()["error"]["code"] == "unknown_url"
        unsized = http.post(f"{server.address}/chat/completions", content=(b" " * 2**19 for _ in range(3)))
        with pytest.raises(openai.APIStatusError) as failure:
            server.ask("x" * 5 * 2**20)
        assert (failure.value.status_code, unsized.status_code, failure.value.code) == (413, 413, "request_too_large")
        assert server.ask("Hi.").choices and len(server.requests) == 1


@pytest.mark.slow
def test_a_kill_in_mid_write_loses_no_reply_that_was_sent(tmp_path):
    answered, logs = [], tmp_path / "logs"

    def talk(number):
        with suppress(openai.APIConnectionError):
            while True:
                answered.append(server.ask(f"Question {number}. " + "word " * 20_000).id)

    with scripted(lambda request: said("An answer.")) as (upstream, _):
        with serve_process(upstream, "--log", logs) as (process, server), ThreadPoolExecutor(8) as pool:
            pool.map(talk, range(8))
            while len(answered) < 30:
                time.sleep(0.01)
            process.kill()
        (log,) = logs.iterdir()
        whole = log.read_bytes().rpartition(b"\n")[0] + b"\n"
        assert set(answered) <= {json.loads(line)["id"] for line in whole.splitlines()}
        log.write_bytes(whole + whole[:500])  # A kill seldom falls inside the write itself.

        with serve_process(upstream, "--log", logs) as (process, server):
            server.client.post("/feedback", body={"id": answered[0], "score": 1}, cast_to=object)
            server.ask("After the restart.")
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
    report = localrl.check_data(logs)
    assert report["conversations"] == len(whole.splitlines()) + 1
    assert [row["row"] for row in report["rejected"]] == [len(whole.splitlines()) + 1]
    assert localrl.fit_router(logs, tmp_path / "router.json")["turns"] == 1


def test_a_reply_that_cannot_be_logged_is_not_sent(tmp_path):
    with served_script(lambda request: said("Hi."), log=tmp_path / "logs") as server:
        (tmp_path / "logs").rmdir()
        with pytest.raises(openai.InternalServerError, match="log cannot be written"):
            server.ask("Hi.")


def test_a_forgotten_conversation_does_not_join_its_twin():
    with served_script(lambda request: said("", LS), "serve.conversations=1") as server:
        first, twin = server.ask("Go.", tools=[BASH]), server.ask("Go.", tools=[BASH])
        again = server.ask(going_on("Go.", first, "mine"), tools=[BASH])
    assert again.localrl["conversation"] == first.localrl["conversation"] != twin.localrl["conversation"]


def test_a_call_that_the_client_has_rewritten_is_known_by_its_id():
    with served_script(reporter()) as server:
        history = going_on("Go.", server.ask("Go.", tools=[BASH]), "seen")
        history[1]["tool_calls"][0]["function"]["arguments"] = '{"command": "ls", "timeout": 30}'
        assert server.ask(history, tools=[BASH]).choices[0].message.content.startswith("Now: goal0.|seen")


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_slow_endpoint():
    asked, released = threading.Event(), threading.Event()
    with (
        scripted(lambda request: asked.set() or (released.wait(120) and said("Late."))) as (upstream, _),
        serve_process(upstream) as (process, server),
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(server.ask, "Go.")
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        try:
            assert (process.wait(60), waiting.exception().code) == (0, "shutting_down")
        finally:
            released.set()
        assert "Traceback" not in process.stderr.read()
