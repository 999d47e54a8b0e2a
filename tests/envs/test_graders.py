"""The user's graders and rewards: what they are shown, and what happens when they raise or abstain."""

import asyncio
import http.client
import socket
from contextlib import closing

import httpx
import pytest

import localrl
from localrl import InputError, RunError
from localrl.chat.tool_calls import assistant_message
from localrl.envs.crashes import Crash, users_code
from localrl.envs.protocol import EnvFailure
from localrl.evaluation.scores import evaluate
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.rewards.combined import Rewards
from localrl.rollout.requests import Completion
from localrl.rollout.runner import EpisodeJob
from localrl.train.grpo.advantages import turn_advantages
from tests.support.own import runtimes
from tests.support.playing import Answering, Script, call, episode, play_one
from tests.support.servers import mock_server

GUESS = '''
class Environment:
    def reset(self, seed):
        self.number, self.reply = seed, ""
        return f"Say {seed}"

    def say(self, reply: str):
        """Say it.

        Args:
            reply: A number.
        """
        self.reply, self.done = reply, True

    def get_reward(self):
        if self.reply == "offline":
            raise ConnectionRefusedError
        if self.reply == "pass":
            return None
        return 1 - abs(int(self.reply) - self.number)
'''
TOOLS, PROMPTS = {"name": "tools", "seeds": 20, "held_out": 0}, {"name": "prompts"}
SUMS = [{"question": "1 + 1?", "answer": "Add them.\n#### 2"}]


@pytest.fixture
def runtime_of(tmp_path):
    yield from runtimes(tmp_path)


@pytest.fixture
def reward(tmp_path):
    """Gives the override that makes a function named `mine` the only reward."""

    def override(source):
        (tmp_path / "mine.py").write_text(source)
        return f"grpo.rewards={{mine: {{file: {tmp_path / 'mine.py'}}}}}"

    return override


def scored(runtime, *replies):
    """The episodes, and those of them that count."""
    group = [play_one(runtime.engine, Script(reply)) for reply in replies]
    return group, Rewards(runtime.recipe.grpo, runtime.engine.spec.env).score([group], 3)[0]


@pytest.mark.slow
def test_a_reply_that_crashes_the_grader_is_a_loss_in_the_score(runtime_of, capsys):
    def answer(request):
        number = int(request.episode.opening.split()[-1])
        return call("say", reply="dunno" if number < 11 else str(number))

    runtime = runtime_of(GUESS, TOOLS, "env.held_out=1", "grpo=null", "eval={}")
    score, episodes = evaluate("model", runtime.engine, Answering(answer), runtime.experience, EvalSettings(), 0)
    assert (score["success"], score["episodes"], score["failed"]) == (0.45, 20, 0)
    crashed = next(episode for episode in episodes if not episode.won)
    assert "ValueError at safe.py, line 20" in crashed.reason
    assert capsys.readouterr().err.count("safe.py, line 20") == 1


@pytest.mark.slow
@pytest.mark.parametrize("protect", [True, False])
def test_in_training_a_crash_is_never_the_safe_choice_and_an_outage_or_none_is_left_out(runtime_of, protect):
    runtime = runtime_of(GUESS, TOOLS, f"grpo.protect_wins={protect}")
    right = int(runtime.engine.spec.env.tasks("train")[0].id)
    replies = (right, right + 2, right + 9, "dunno", "offline", "pass")
    (*_, offline, abstained), counted = scored(runtime, *(call("say", reply=str(reply)) for reply in replies))
    assert [one.reward for one in counted] == [1, -1, -8, -8]
    assert turn_advantages(counted, runtime.recipe.grpo)[3] == [-4]
    assert offline.failed and "ConnectionRefusedError" in offline.error
    assert abstained.failed and "None" in abstained.error


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["__import__('time').sleep(999)", "__import__('os')._exit(1)"])
def test_a_reply_that_hangs_or_ends_the_grader_is_a_loss_and_no_reward_reads_its_world(runtime_of, reward, fault):
    override = reward("def mine(environments, **kwargs): return [-len(one.reply) for one in environments]")
    runtime = runtime_of(
        GUESS.replace("raise ConnectionRefusedError", fault), TOOLS, override, "grpo.rewards.success={}"
    )
    engine = runtime.engine
    engine.spec.env._server._timeout = 2  # The start was given longer, for a busy machine.
    job, replies = EpisodeJob(engine.spec.env.tasks("train")[0], 0), iter(["offline", "100", "200"])
    with engine.played_for_rewards(
        [job] * 3, Answering(lambda request: call("say", reply=next(replies))), runtime.experience
    ) as group:
        (counted,) = Rewards(runtime.recipe.grpo, engine.spec.env).score([group], 1)
    (hung,) = (one for one in counted if one.broke_grader)
    assert (len(counted), hung.ending, "get_reward did not return" in hung.reason) == (3, "lost", True)
    assert hung.reward == min(one.reward for one in counted) < -100


def test_a_graders_own_time_limit_is_a_crash_and_a_silent_server_an_outage():
    with pytest.raises(Crash), users_code():
        asyncio.run(asyncio.wait_for(asyncio.sleep(999), 0.01))
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = http.client.HTTPConnection(*server.getsockname(), timeout=0.05)
        with closing(client), pytest.raises(EnvFailure), users_code():
            client.request("GET", "/")
            client.getresponse()


def test_a_verdict_function_that_raises_exits_or_gives_nan_loses_even_where_zero_passes(runtime_of):
    source = "import sys\ndef grade(completions, **kwargs): return [eval(completions[0])]"
    engine = runtime_of(source, PROMPTS | {"verdict": "grade", "pass_score": 0}, rows=SUMS).engine
    played = [play_one(engine, Script(reply)) for reply in ("0", "dunno", "sys.exit()", "float('nan')", "None")]
    assert [one.ending for one in played] == ["won", "lost", "lost", "lost", "lost"]
    assert "NameError at safe.py, line 2" in played[1].reason


def test_a_grader_that_crashes_on_everything_is_named_and_stops_grpo_but_no_score(tiny_recipe, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("\n".join(f'{{"prompt": "Count to {n}."}}' for n in range(40)))
    (tmp_path / "grade.py").write_text("def grade(completions, **others):\n    return [int(c) for c in completions]")
    env = (
        f"env={{name: prompts, tasks: {tmp_path}/rows.jsonl, file: {tmp_path}/grade.py, verdict: grade, held_out: 0.5}}"
    )
    overrides = ["sft=null", env, "eval.tasks=20"]
    assert localrl.run(tiny_recipe, [*overrides, "grpo=null"], tmp_path / "scored")["eval"]["base"]["success"] == 0
    assert "grade.py, line 2" in capsys.readouterr().err
    with pytest.raises(RunError, match=r"crashed on all 16 episodes .* at grade.py, line 2"):
        localrl.run(tiny_recipe, overrides, tmp_path / "trained")


@pytest.mark.parametrize(("status", "kind"), [(503, EnvFailure), (429, EnvFailure), (400, Crash), (None, EnvFailure)])
def test_a_service_that_a_grader_cannot_reach_is_an_outage_and_one_that_refuses_the_reply_is_not(status, kind):
    def grade(address):
        try:
            httpx.get(address, trust_env=False).raise_for_status()
        except httpx.HTTPError as error:
            raise RuntimeError("no grade") from error

    with mock_server(lambda path, body: (status, {})) as address:
        if status:
            with pytest.raises(kind), users_code():
                grade(address)
    if not status:
        with pytest.raises(kind), users_code():
            grade(address)


@pytest.mark.parametrize(
    "source",
    [
        "import json\ndef mine(completions, **kwargs):\n    return [json.loads(text) for text in completions]",
        "import json\ndef mine(episodes):\n    return [json.loads(e.turns[0].message['content']) for e in episodes]",
    ],
)
def test_a_reward_that_raises_names_its_line_and_the_episode(runtime_of, reward, source):
    runtime = runtime_of("", PROMPTS, reward(source), rows=SUMS)
    with pytest.raises(RunError, match=r"(?s)at mine.py, line 3: .*step 3.*task row-.*1 \+ 1\?.*'dunno'"):
        scored(runtime, "1", "dunno", "2")


def test_a_reward_that_indexes_messages_gets_them_for_a_text_prompt(runtime_of, reward):
    source = (
        "def mine(prompts, completions, answer, **kwargs):\n"
        "    assert prompts[0][-1]['content'] == '1 + 1?'\n"
        "    return [float(a.strip() in c[0]['content']) for c, a in zip(completions, answer)]"
    )
    group, _ = scored(runtime_of("", PROMPTS, reward(source), rows=SUMS), "Add them.\n#### 2", "3")
    assert [one.rewards["mine"] for one in group] == [1, 0]


@pytest.mark.parametrize("result", ["{}", "{{'score': {}, 'seen': 1}}"])
def test_verls_rows_and_rewards(runtime_of, reward, result):
    source = (
        "def mine(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert (data_source, extra_info) == ('boats', {'index': 4})\n"
        f"    return {result.format('float(ground_truth in solution_str)')}"
    )
    row = {"data_source": "boats", "prompt": [{"role": "user", "content": "1 + 1?"}], "extra_info": {"index": 4}}
    rows = [row | {"reward_model": {"style": "rule", "ground_truth": "2"}}]
    group, _ = scored(runtime_of("", PROMPTS, reward(source), rows=rows), "2", "20", "3")
    assert [(one.won, one.rewards["mine"]) for one in group] == [(True, 1), (False, 1), (False, 0)]
    engine = runtime_of(source, PROMPTS | {"verdict": "mine"}, rows=rows).engine
    assert [play_one(engine, Script(reply)).won for reply in ("20", "3")] == [True, False]
    with pytest.raises(InputError, match="takes 'ground_truth'"):
        runtime_of(source, PROMPTS | {"verdict": "mine"}, rows=[row])


def test_an_episode_is_left_out_only_if_none_of_its_rewards_applies(runtime_of, reward):
    override = reward("def mine(completions, **kwargs): return [int(c) if c.isdigit() else None for c in completions]")
    alone = runtime_of("", PROMPTS, override, "grpo.rewards.invalid_actions={}", rows=SUMS)
    assert [one.reward for one in scored(alone, "4", "dunno", "6")[1]] == [4, 6]
    beside = runtime_of("", PROMPTS, override, "grpo.rewards.success={}", rows=SUMS)
    assert [one.reward for one in scored(beside, "4", "dunno", "6")[1]] == [4, 0, 6]


def test_an_unfinished_thought_is_not_shown_as_a_closed_one(runtime_of, reward):
    override = reward("def mine(completions, **kwargs): return ['</think>' in text for text in completions]")
    replies = (
        Completion(assistant_message("2", reasoning="Hm.")),
        Completion(assistant_message("", reasoning="Hm"), cut_off=True),
    )
    assert [one.rewards["mine"] for one in scored(runtime_of("", PROMPTS, override, rows=SUMS), *replies)[0]] == [1, 0]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [("mine", [0.8, 0.1], [0.8, 0.1]), ("mine", [-0.1, -0.3], [-0.3, -0.3]), ("diversity", [0.8, 0.1], [0.1, 0.1])],
)
def test_early_losses_keep_the_credit_of_the_users_reward_and_save_none_of_its_costs(tmp_path, name, values, expected):
    (file := tmp_path / "mine.py").write_text(f"def {name}(episodes): return {values}")
    group = [episode("go a"), episode("go a", "go b")]
    Rewards(GrpoSettings(rewards={name: {"file": str(file)}})).score([group], 1)
    assert [one.reward for one in group] == pytest.approx(expected)
