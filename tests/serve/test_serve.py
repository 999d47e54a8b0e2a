"""The endpoint's protocol and its harness, through the official client, in front of scripted endpoints."""

import json
import os
import shutil
import subprocess
import threading

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl.chat.tool_calls import assistant_message, parse_tagged_json, string_tool
from localrl.serve.stream_writer import StreamWriter, settled, until
from tests.support import commands
from tests.support.playing import household_engine
from tests.support.serving import BASH, events, going_on, in_turn, log_lines, said, scripted, served_script

both_ways = pytest.mark.parametrize("stream", [False, True])
COMMIT, LS = ("commit", {"subgoal": "look around"}), ("bash", {"command": "ls"})


def names(request):
    return [tool["function"]["name"] for tool in request.get("tools", ())]


def story(request):
    return [
        m["tool_calls"][0]["function"]["name"] if "tool_calls" in m else m["content"] for m in request["messages"][1:]
    ]


@both_ways
def test_harness_calls_are_answered_and_put_back_and_the_clients_pass_through(stream):
    script = in_turn(
        said("First a plan.", COMMIT, reasoning="Plan it."),
        said("", LS, reasoning="Now look."),
        said("", ("track", {"query": "ls"})),
        said("One file\u2028only."),
    )
    with served_script(script) as server:
        first = server.ask("What is here?", stream, tools=[BASH])
        (choice,) = first.choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "First a plan.")
        assert choice.message.reasoning_content == "Plan it.\n\nNow look."
        assert [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls] == [LS]
        (last,) = server.ask(going_on("What is here?", first, "a.txt"), stream, tools=[BASH]).choices
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "One file\u2028only.", None)
    assert names(server.requests[0]) == ["bash", "track", "commit", "recall", "note"]
    assert story(server.requests[-1]) == [
        *("What is here?", "commit", "Now: look around."),
        *("bash", "a.txt", "track", "bash ls: a.txt"),
    ]
    assert server.requests[-1]["messages"][4]["reasoning_content"] == "Now look."


def test_text_reaches_the_client_before_the_model_has_finished():
    heard = threading.Event()

    def slowly(request):
        first, *rest = events(said("Hello there"))
        yield first
        assert heard.wait(30)
        yield from rest

    with served_script(slowly) as server:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = server.client.chat.completions.create(
            model="x", messages=[{"role": "user", "content": "Hi"}], **options
        )
        assert next(chunk for chunk in chunks if chunk.choices[0].delta.content).choices[0].delta.content == "Hel"
        heard.set()
        *rest, usage = chunks
    assert "".join(chunk.choices[0].delta.content or "" for chunk in rest) == "lo there"
    assert usage.choices == [] and usage.usage is not None


def test_parallel_calls_are_divided_between_the_harness_and_the_client():
    pwd = ("bash", {"command": "pwd"})
    with served_script(in_turn(said("", LS, COMMIT, pwd), said("Done."))) as server:
        first = server.ask("Go.", tools=[BASH])
        history = going_on("Go.", first, "a.txt", "/tmp")
        server.ask([*history[:-2], history[-1], history[-2]], tools=[BASH])
    assert len({call.id for call in first.choices[0].message.tool_calls}) == 2
    assert (first.localrl["harness_calls"], first.usage.total_tokens) == (1, 12)
    assert story(server.requests[1]) == ["Go.", "commit", "Now: look around.", "bash", "a.txt", "/tmp"]


def test_a_clients_tool_keeps_its_name_and_its_fields_reach_the_endpoint():
    own = string_tool("commit", "Make a git commit.", "message")
    with served_script(in_turn(said("", ("commit", {"message": "m", "odd": 1})))) as server:
        reply = server.ask("Go.", tools=[own], top_p=0.5, stop="END", max_completion_tokens=7, temperature=0)
    assert reply.choices[0].message.tool_calls[0].function.name == "commit"
    assert names(request := server.requests[0]) == ["commit", "track", "recall", "note"]
    assert [request[key] for key in ("top_p", "stop", "max_completion_tokens", "temperature")] == [0.5, ["END"], 7, 0]


@both_ways
def test_mistakes_are_corrected_out_of_sight_and_endless_calls_are_ended(stream):
    broken = said("", LS)
    broken["message"]["tool_calls"][0]["function"]["arguments"] = '{"command'
    with served_script(in_turn(said("", ("rm", {})), broken, said("", ("note", {})), said("Fine."))) as server:
        assert server.ask("Go.", stream, tools=[BASH]).choices[0].message.content == "Fine."
    told = story(server.requests[-1])[2::2]
    assert told == ["There is no tool named rm.", "That tool call is malformed.", "note needs a insight."]

    def stubborn(request):
        return said("", COMMIT) if names(request) else said("At last.")

    with served_script(stubborn, "serve.max_hidden_steps=3") as server:
        assert server.ask("Go.", stream).choices[0].message.content == "At last."
    assert len(server.requests) == 4


@both_ways
def test_a_reply_that_is_cut_off_says_so(stream):
    with served_script(in_turn(said("Half a", finish="length"))) as server:
        (choice,) = server.ask("Go.", stream).choices
    assert (choice.finish_reason, choice.message.content) == ("length", "Half a")


@pytest.mark.parametrize("system", [None, "as trained", "without the harness"])
def test_a_model_of_commands_gets_the_prompts_that_it_was_trained_on(system):
    trained = household_engine().spec.system
    given = {"as trained": trained, "without the harness": household_engine(harness={"mode": "off"}).spec.system}
    opening = [
        *[{"role": "system", "content": given.get(system)}] * bool(system),
        {"role": "user", "content": "House 1. Wash the mug."},
    ]
    script = in_turn(said("commit find mug"), said("go desk"), said("track mug"), said("take mug"))
    with served_script(script, recipe="quickstart") as server:
        first = server.ask(opening, stream=True)
        second = server.ask(going_on(opening, first, "At the desk: mug."))
    assert [one.choices[0].message.content for one in (first, second)] == ["go desk", "take mug"]
    assert (last := server.requests[-1])["messages"][0]["content"] == trained
    assert story(last)[1:] == [
        "commit find mug",
        "Now: find mug.",
        "go desk",
        "At the desk: mug.",
        "track mug",
        "mug is at desk",
    ]
    assert (names(last), last["max_tokens"], last["temperature"]) == ([], 10, 0)


def test_a_verifier_chooses_among_candidates_and_only_the_winner_goes_out():
    candidates = iter(["go bed", "go desk", "go bed"])
    verify = "harness.verify={candidates: 3, by: expert}"
    with served_script(lambda request: said(next(candidates)), verify, recipe="quickstart") as server:
        reply = server.ask("House 1. Wash the mug. It is at the desk.", stream=True)
    assert (reply.choices[0].message.content, len(server.requests)) == ("go desk", 3)


def test_the_served_model_can_verify_its_own_calls():
    safe, drawn = ("bash", {"command": "ls"}), iter([("bash", {"command": "rm -r x"}), ("bash", {"command": "ls"})])

    def script(request):
        if "Judge candidates" not in request["messages"][0]["content"]:
            return said("Trying.", next(drawn))
        return said("A=9 B=0" if 'A: bash(command="ls")' in request["messages"][1]["content"] else "A=0 B=9")

    with served_script(script, "harness.verify={candidates: 2, method: pairs}") as server:
        message = server.ask("Go.", stream=True, tools=[BASH]).choices[0].message
    assert (message.content, json.loads(message.tool_calls[0].function.arguments)) == ("Trying.", safe[1])


def test_a_first_answer_that_is_sent_back_to_be_checked_is_not_streamed():
    with served_script(in_turn(said("Five."), said("Four.")), "harness.check_before_finishing=true") as server:
        assert server.ask("Two and two?", stream=True).choices[0].message.content == "Four."


def test_the_router_picks_a_tier_for_each_user_turn_and_a_name_overrides_it(tmp_path):
    hard = "Mend this.\n```\n" + "x = 1\n" * 150 + "```"
    with scripted(in_turn(said("", LS), said("big"), said("big"))) as (big, _):
        pool = f"serve.pool.big={{target: '{big}#scripted', tier: 3}}"
        with served_script(lambda request: said("small"), pool, log=tmp_path) as server:
            assert [model.id for model in server.client.models.list()] == ["auto", "localrl", "big"]
            first = server.ask(hard, tools=[BASH])
            second = server.ask(history := going_on(hard, first, "ok"), tools=[BASH])
            server.ask(going_on(history, second, "Thanks."))
            server.ask("Hi.", model="big")
            server.ask(hard, model="localrl")
    assert [(line["tier"], line["demand"] > 1) for line in log_lines(tmp_path)] == [
        *[(3, True), (3, True), (1, False), (3, False), (1, True)]
    ]


def test_a_key_is_needed_beyond_loopback_and_web_pages_are_kept_out(monkeypatch):
    result = commands.localrl("serve", "quickstart", "--host", "0.0.0.0")
    assert (result.exit_code, "needs a key" in result.stderr) == (2, True)
    with served_script(lambda request: said("Hi."), key="a-long-key") as server:
        assert server.ask("Hi.").choices[0].message.content == "Hi."
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
    with served_script(lambda request: said("Hi.")) as server:
        for header in ({"Origin": "https://page.example"}, {"Host": "rebound.example"}):
            with pytest.raises(openai.PermissionDeniedError):
                server.ask("Hi.", extra_headers=header)
        assert server.ask("Hi.", extra_headers={"Origin": "http://localhost:3000"}).choices
        taken = commands.localrl("serve", server.address, "--port", server.address.split(":")[2][:-3])
    assert "Cannot listen" in taken.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.gguf"], "does not exist"),
        (["UPSTREAM", "--workspace", "nowhere"], "no folder"),
        (["UPSTREAM", "--client-key-env", "LOCALRL_UNSET"], "not set"),
        (["UPSTREAM", "serve.pool.b={target: b/c, tier: 1}"], "a tier of its own"),
        (["UPSTREAM", "serve.router=missing.json"], "no file"),
        (["UPSTREAM", "serve.max_hidden_step=1"], "serve.max_hidden_steps"),
    ],
)
def test_bad_input_is_refused_before_serving(arguments, cause):
    with scripted(in_turn()) as (upstream, _):
        result = commands.localrl("serve", *[one.replace("UPSTREAM", upstream) for one in arguments], "--port", 0)
    assert result.exit_code == 2 and cause in result.stderr


PIECES = [
    "a",
    " ",
    "\n",
    "é",
    "<",
    "<tool",
    "END",
    "EN",
    "{",
    '<tool_call>{"name": "bash", "arguments": {}}</tool_call>',
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.booleans())
def test_what_is_streamed_adds_up_to_the_parsed_reply(text, stops):
    stops, pieces = ["END"] * stops, []
    writer = StreamWriter(lambda name, piece: pieces.append(piece))
    for size in range(len(text)):
        writer.write(settled(assistant_message(text[:size]), stops, True))
    content = until(parse_tagged_json(text, [BASH])[0], stops)
    writer.write(assistant_message(content))
    assert "".join(pieces) == content


@pytest.mark.slow
def test_mini_swe_agent_works_unmodified(tmp_path):
    if not shutil.which("mini"):
        pytest.skip("mini-swe-agent is not on the PATH")
    script = in_turn(
        said("", ("commit", {"subgoal": "write the file"})),
        said("Writing.", ("bash", {"command": "echo hello > hello.txt && echo written"})),
        said("", ("track", {"query": "hello"})),
        said("Done.", ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})),
    )
    (project := tmp_path / "project").mkdir()
    with served_script(script, workspace=project, log=tmp_path / "logs") as server:
        settings = {"OPENAI_API_BASE": server.address, "OPENAI_API_KEY": "none", "HOME": str(tmp_path)}
        settings |= {
            "MSWEA_CONFIGURED": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        command = [
            "mini",
            "-m",
            "openai/localrl",
            "-t",
            "Write hello.txt.",
            "-y",
            "--exit-immediately",
            "-o",
            "../out.json",
        ]
        result = subprocess.run(
            command, cwd=project, env=os.environ | settings, capture_output=True, text=True, input=""
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["info"]["exit_status"] == "Submitted"
    assert (project / "hello.txt").read_text() == "hello\n"
    assert story(server.requests[-1])[1:4] == ["commit", "Now: write the file.", "bash"]
    assert "Files: hello.txt" in story(server.requests[-1])[-1]
    assert len({line["conversation"] for line in log_lines(tmp_path / "logs")}) == 1


@both_ways
def test_a_required_call_is_asked_for_again_and_only_the_reply_that_has_it_goes_out(stream):
    choice = {"type": "function", "function": {"name": "bash"}}
    with served_script(in_turn(said("No need."), said("\n\nWell.", LS, reasoning="Hm."))) as server:
        reply = server.ask("Go.", stream, tools=[BASH, string_tool("other", "Other.", "x")], tool_choice=choice)
    message = reply.choices[0].message
    assert (reply.model, message.content, message.tool_calls[0].function.name) == (
        "localrl",
        "Well.",
        "bash",
    )
    assert "other" not in names(server.requests[0])


def test_the_clients_call_outlasts_the_limit_on_harness_calls():
    with served_script(in_turn(said("", COMMIT, ("note", {"insight": "x"}), LS)), "serve.max_hidden_steps=1") as server:
        assert server.ask("Go.", tools=[BASH]).choices[0].message.tool_calls[0].function.name == "bash"


def test_streamed_calls_that_share_an_index_stay_two():
    calls = [{"index": 0, "id": id, "function": {"name": "bash", "arguments": "{}"}} for id in "ab"]
    choices = [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"} for call in calls]
    with served_script(lambda _: (f"data: {json.dumps({'choices': [c]})}\n\n".encode() for c in choices)) as server:
        assert len(server.ask("Go.", stream=True, tools=[BASH]).choices[0].message.tool_calls) == 2
