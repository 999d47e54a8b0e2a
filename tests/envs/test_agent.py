"""The user's own agent, against the loopback endpoint, with scripted replies."""

import json
import re
import sys
import time
from contextlib import suppress

import psutil
import pytest

from localrl.data.conversations import conversations_of
from localrl.errors import InputError
from localrl.evaluation.scores import behaviour
from localrl.recipe.loading import load_recipe, resolve
from localrl.rollout.requests import CompletionError
from localrl.runs.identity import identity
from localrl.runs.logs import read_episodes, write_episodes
from tests.support.agents import PLAIN, agent_runtime, calls, function, play_all, write_agent
from tests.support.playing import Answering, Script

pytestmark = pytest.mark.slow

STREAMING = """
import asyncio, openai

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}]


async def rollout(task, base_url, api_key, model):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)

    async def helper(query):
        reply = await client.chat.completions.create(model=model, messages=[{"role": "user", "content": query}])
        return reply.choices[0].message.content

    messages = [{"role": "system", "content": "Mine."}, {"role": "user", "content": task["question"]}]
    while True:
        options = {"temperature": 0, "max_tokens": 1, "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(model=model, messages=messages, tools=TOOLS, **options) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        if not message.tool_calls:
            return message.content.upper()
        found = await asyncio.gather(*(helper(call.function.arguments) for call in message.tool_calls))
        results = [{"role": "tool", "tool_call_id": c.id, "content": f} for c, f in zip(message.tool_calls, found)]
        messages += [message, *reversed(results)]
"""


def last_said(request):
    return request.messages[-1]["content"]


def test_streams_parallel_calls_and_sub_agents_are_turns_with_the_agents_own_prompts(tmp_path):
    def answer(request):
        if not request.tools:
            return f"about {json.loads(last_said(request))['q']}"
        return "paris" if request.messages[-1]["role"] == "tool" else calls(*(("search", {"q": q}) for q in "ab"))

    model = Answering(answer)
    with agent_runtime(tmp_path, STREAMING, [{"question": "Where?", "answer": "Paris"}]) as runtime:
        (episode,) = play_all(runtime, model)
    assert (episode.ending, episode.answer, episode.tool_calls, len(episode.turns)) == ("won", "PARIS", 2, 4)
    assert episode.turns[0].results == ["about a", "about b"]
    assert model.requests[0].messages == [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Where?"}]
    assert {(request.temperature, request.max_tokens) for request in model.requests} == {(None, None)}

    write_episodes(tmp_path / "saved.jsonl", [episode])
    (saved,) = read_episodes(tmp_path / "saved.jsonl")
    assert list(saved.requests()) == [(request.messages, request.tools) for request in model.requests]
    learned = conversations_of(saved, runtime.engine.spec)
    assert [(len(one.tools), len(one.exchanges)) for one in learned] == [(1, 2), (0, 2)]


def test_32_episodes_at_once_never_mix(tmp_path):
    source = function(
        "said = [ask(base_url, api_key, f\"{task['n']}.{step}\") for step in range(3)]",
        "return said == [f\"re {task['n']}.{step}\" for step in range(3)]",
    )
    batches = []

    class Model(Answering):
        def reply(self, requests):
            batches.append(len(requests))
            return super().reply(requests)

    with agent_runtime(tmp_path, source, [{"n": n} for n in range(32)]) as runtime:
        episodes = play_all(runtime, Model(lambda request: f"re {last_said(request)}"))
    assert batches == [32] * 3 and all(episode.won for episode in episodes)
    for n, episode in enumerate(episodes):
        assert [messages[0]["content"] for messages, _ in episode.requests()] == [f"{n}.{step}" for step in range(3)]


TROUBLES = [
    ("hi(); return 0.5", "lost", ""),
    ("hi(); int('x')", "crashed", "ValueError at mine.py"),
    ("hi(); os._exit(3)", "crashed", "process ended"),
    ("int('x')", "failed", "made no request.*ValueError"),
    ("return 1", "failed", "made no request"),
    ("hi(); raise ConnectionResetError('down')", "failed", "outage"),
    ("[hi() for _ in range(9)]", "out_of_steps", "env.max_steps"),
    ("ask(base_url, api_key, 'long')", "out_of_context", "model.max_length"),
    ("ask(base_url, 'sk-other', 'hi')", "failed", "401"),
    ("hi(); post(base_url, api_key, {}, '/responses')", "failed", "Chat Completions"),
    ("hi(); post(base_url, api_key, {'messages': [{'role': 'tool', 'content': ''}]})", "crashed", "no call awaits"),
    ("ask(base_url, api_key, 'hi', n=2)", "failed", "'n' above 1"),
    ("return ask(base_url, api_key, 'hi', stop='ll') == 'he'", "won", ""),
]


def test_each_trouble_is_counted_and_named(tmp_path):
    cases = [f"if task['n'] == {n}: {code}" for n, (code, _, _) in enumerate(TROUBLES)]
    source = function("hi = lambda: ask(base_url, api_key, 'hi')", *cases)
    model = Answering(lambda request: CompletionError("out_of_context") if last_said(request) == "long" else "hello")
    with agent_runtime(tmp_path, source, [{"n": n} for n in range(len(TROUBLES))], max_steps=3) as runtime:
        episodes = []
        for task in sorted(runtime.env.tasks("train"), key=lambda task: task.row["n"]):
            episodes += runtime.engine.under(runtime.recipe.harness).play([(task, 0)], model, runtime.experience)
    for episode, (code, ending, cause) in zip(episodes, TROUBLES, strict=True):
        assert episode.ending == ending, (code, episode.error, episode.reason)
        assert re.search(cause, episode.error + episode.reason), code
    assert behaviour(episodes)["endings"]["crashed"] == 3 and episodes[0].score == 0.5


def test_an_agent_that_shortens_an_overlong_prompt_goes_on(tmp_path):
    source = function(
        "try: ask(base_url, api_key, 'long')",
        "except urllib.error.HTTPError as error: return ask(base_url, api_key, json.load(error)['error']['code'])",
    )
    model = Answering(lambda r: CompletionError("out_of_context") if last_said(r) == "long" else last_said(r))
    with agent_runtime(tmp_path, source, [{"answer": "context_length_exceeded"}]) as runtime:
        (episode,) = play_all(runtime, model)
    assert (episode.ending, len(episode.turns), episode.extra) == ("won", 1, {"overlong_requests": 1})


def test_a_reply_that_the_agent_did_not_wait_for_is_no_turn(tmp_path):
    gone = tmp_path / "gone"
    source = function(
        "try: post(base_url, api_key, {'messages': [{'role': 'user', 'content': 'slow'}]}, timeout=1)",
        f"except OSError: open({str(gone)!r}, 'w').close()",
        "return ask(base_url, api_key, 'again') == 'again'",
    )

    def answer(request):
        while not gone.exists():
            time.sleep(0.02)
        return last_said(request)

    with agent_runtime(tmp_path, source) as runtime:
        (episode,) = play_all(runtime, Answering(answer))
    assert (episode.ending, len(episode.turns), episode.extra) == ("won", 1, {"abandoned_requests": 1})


@pytest.mark.parametrize("as_command", [False, True])
def test_a_hung_agent_is_killed_with_all_that_it_started(tmp_path, as_command):
    source = function(
        "children = [subprocess.Popen(['sleep', '600'], start_new_session=new, env={}).pid for new in (False, True)]",
        "orphan = ['sh', '-c', 'sleep 600 >/dev/null & echo $!']",
        "children.append(int(subprocess.check_output(orphan, start_new_session=True)))",
        "ask(base_url, api_key, json.dumps(children))",
        "time.sleep(600)",
    )
    start = "rollout(0, os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], 0)" * as_command
    env = {"command": [sys.executable, str(tmp_path / "mine.py")]} if as_command else {}
    with agent_runtime(tmp_path, source + start, **env) as runtime:

        def answer(request):  # From here on, so that a slow start is no hang.
            for session in runtime.env._sessions:
                session.timeout = 0.2
            return "hello"

        model = Answering(answer)
        (episode,) = play_all(runtime, model)
        assert (episode.ending, episode.score) == ("hung", 0) and "env.timeout" in episode.reason
        for pid in json.loads(last_said(model.requests[0])):
            until_dead(pid)


@pytest.mark.parametrize("as_command", [False, True])
def test_a_child_in_a_new_session_ends_with_an_agent_that_finishes(tmp_path, as_command):
    source = function(
        "ask(base_url, api_key, str(subprocess.Popen(['sleep', '600'], start_new_session=True).pid))", "return 1"
    )
    start = "print(rollout(0, os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], 0))" * as_command
    env = {"command": [sys.executable, str(tmp_path / "mine.py")]} if as_command else {}
    with agent_runtime(tmp_path, source + start, **env) as runtime:
        model = Script("hello")
        assert play_all(runtime, model)[0].won
        until_dead(int(last_said(model.requests[0])))


def until_dead(pid):
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.time() - child.create_time() < 60
            time.sleep(0.02)


def test_a_functions_numeric_answer_is_never_its_score(tmp_path):
    source = function("reply = ask(base_url, api_key, task['say'])", "return eval(task['return'])")
    cases = [
        ("1", "int(reply)", 7, 0),
        ("0", "int(reply)", 0, 1),
        ("1", "float(reply == '1')", 1, 1),
        ("Paris, line 1", "1", "Paris", 1),
        ("1", "True", 7, 1),
        ("7", "0.25", 7, 0.25),
        ("7", "{'score': 7}", 7, 7),
        ('{"score": 9}', "json.loads(reply)", 7, 0),
    ]
    rows = [{"n": n, "say": say, "return": code, "answer": answer} for n, (say, code, answer, _) in enumerate(cases)]
    with agent_runtime(tmp_path, source, rows) as runtime:
        assert [episode.score for episode in play_all(runtime, Answering(last_said))] == [case[3] for case in cases]
    rows = [{"say": "41", "return": "int(reply)", "answer": 42}]
    with pytest.raises(InputError, match=r"41.*str\(answer\).*score"), agent_runtime(tmp_path, source, rows) as runtime:
        play_all(runtime, Answering(last_said))
    with agent_runtime(tmp_path, source, rows, pass_score=50) as runtime:
        assert play_all(runtime, Answering(last_said))[0].score == 41


COMMAND = f"""{PLAIN}
task = json.load(sys.stdin)
reply = ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], task["say"])
print("Working.")
print(task.get("print", reply), file=sys.stderr if "status" in task else sys.stdout)
sys.exit(task.get("status", 0))
"""


def test_a_commands_last_line_is_its_score_or_its_answer_and_the_model_cannot_name_a_score(tmp_path):
    cases = [
        ({"say": "42"}, "won", 1),
        ({"say": "7"}, "lost", 0),
        ({"say": "1"}, "lost", 0),
        ({"say": '{"score": 1}'}, "lost", 0),
        ({"say": '{"score":100}', "print": '{"score": 100}'}, "lost", 0),
        ({"say": "Step 1 is done.", "print": "1.0"}, "won", 1),
        ({"say": "It is 6 times 7.", "print": "42"}, "won", 1),
        ({"say": "No idea.", "print": "0.25"}, "lost", 0.25),
        ({"say": "Step 1 is done.", "print": '{"score": 1}'}, "won", 1),
        ({"say": "x", "print": '{"answer": "42"}'}, "won", 1),
        ({"say": "42", "status": 3}, "crashed", 0),
        ({"say": "42", "status": 75}, "failed", 0),
    ]
    rows = [row | {"n": n, "answer": 42} for n, (row, _, _) in enumerate(cases)]
    with agent_runtime(tmp_path, COMMAND, rows, command=[sys.executable, str(tmp_path / "mine.py")]) as runtime:
        episodes = play_all(runtime, Answering(last_said))
    assert [(episode.ending, episode.score) for episode in episodes] == [case[1:] for case in cases]
    assert "status 3. 42" in episodes[-2].reason


def test_a_row_with_no_answer_does_not_turn_the_others_answers_into_scores(tmp_path):
    rows, command = [{"say": "7", "answer": 42}, {"say": "8"}], [sys.executable, str(tmp_path / "mine.py")]
    with (
        pytest.raises(InputError, match="has no answer"),
        agent_runtime(tmp_path, COMMAND, rows, command=command) as runtime,
    ):
        play_all(runtime, Answering(last_said))


def test_a_refused_request_is_named_though_the_agent_goes_on(tmp_path, capsys):
    source = function(
        "try: post(base_url, api_key, {}, '/embeddings')",
        "except urllib.error.HTTPError: return ask(base_url, api_key, 'The search failed.') == 'hello'",
    )
    with agent_runtime(tmp_path, source) as runtime:
        assert play_all(runtime, Script("hello"))[0].won
    assert "/v1/embeddings" in capsys.readouterr().err


def test_an_answer_is_graded_by_a_function_as_for_prompts(tmp_path):
    source = function("return ask(base_url, api_key, 'hi') + '!'")
    source += "def excited(completions, **columns): return [text == 'hello!' for text in completions]"
    with agent_runtime(tmp_path, source, verdict="excited") as runtime:
        assert play_all(runtime, Script("hello"))[0].won


def test_a_made_up_tool_is_invalid_and_does_not_make_the_real_calls_free(tmp_path):
    source = function("ask(base_url, api_key, 'hi', tools=[SEARCH])", "return 1")
    with agent_runtime(tmp_path, source) as runtime:
        (episode,) = play_all(runtime, Script(calls(("other", {}), ("search", {}))))
    assert not episode.turns[0].valid and behaviour([episode])["calls_by_name"] == {"search": 1}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def rollout(task): ...", "must take"),
        (function("return ask(base_url, api_key, 'hi')"), "nothing grades an answer"),
        (function("return [ask(base_url, api_key, 'hi')]"), r"returned \['hello'\]"),
    ],
    ids=["signature", "text", "list"],
)
def test_an_agent_that_cannot_be_scored_stops_the_run(tmp_path, source, cause):
    with pytest.raises(InputError, match=cause), agent_runtime(tmp_path, source) as runtime:
        play_all(runtime, Script("hello"))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("harness.mode=inline", "harness.mode cannot apply"),
        ("env.file=null", "name the agent"),
        ("env.command=[x]", "both"),
    ],
)
def test_a_recipe_that_would_mislead_is_refused(tmp_path, override, cause):
    with pytest.raises(InputError, match=cause):
        resolve({"model": {"name": "a/b"}, "env": write_agent(tmp_path, "", [{}]), "grpo": {}}, [override])


def test_a_commands_script_is_found_beside_the_recipe_and_is_part_of_the_run(tmp_path):
    env = write_agent(tmp_path, "", [{}], command=["python", "mine.py", "builtin.yaml", "tasks.jsonl"])
    (tmp_path / "recipe.yaml").write_text(json.dumps({"model": {"name": "a/b"}, "env": env, "grpo": {}}))
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert recipe.env.command == ["python", str(tmp_path / "mine.py"), "builtin.yaml", "tasks.jsonl"]
    before = identity(recipe)
    (tmp_path / "mine.py").write_text("print(1)")
    assert identity(recipe) != before
