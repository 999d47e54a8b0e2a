"""The user's own class, prompts and rewards."""

import json
from pathlib import Path

import psutil
import pytest

import localrl
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire
from localrl.data.transcripts import transcript_of
from localrl.envs.own.prompting import messages_of, prompted_task
from localrl.rewards.combined import Rewards
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.long_prompts import count_long_prompts
from localrl.rollout.requests import Completion
from localrl.rollout.runner import EpisodeJob, EpisodeRunner
from localrl.rows.row import Row
from tests.support.models import small_tokenizer
from tests.support.own import runtimes
from tests.support.playing import Script, call, play_one

SAFE = '''
import os, random, sqlite3, subprocess


class Environment:
    """Open the safe."""

    def reset(self, seed):
        if seed == 3:
            raise OSError("no safe")
        self.seed, self.code = seed, random.randint(1, 10**6)
        return f"The code is {self.code}."

    def dial(self, code: int):
        """Dial a code.

        Args:
            code: A number.
        """
        if self.seed == 5:
            os._exit(0)
        if self.seed == 7:
            subprocess.Popen(["sleep", "7654"])
            while True:
                pass
        self.won = self.code / code == 1
        return "Click."


def reader(opening):
    yield "dial", {"code": int(opening.split()[-1][:-1])}
'''

FOR_TRL = '''
import enum, sqlite3


class Mood(enum.Enum):
    CALM = 1


class Environment:
    def reset(self, **kwargs):
        self.target, self.mood = kwargs["target"], Mood.CALM
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table steps (size)")
        return " Go."

    async def add(self, step: int, why: str = "") -> int:
        """Add to the counter.

        Args:
            step: How much.
            why: A reason.
        """
        self.db.execute("insert into steps values (?)", [step])
        return self._total()

    def jump(self):
        """Set the counter to its target."""

    def _total(self):
        return self.db.execute("select total(size) from steps").fetchone()[0]

    def get_reward(self):
        return min(self._total() / self.target, 1)


def seen(prompts, completions, environments, target, log_metric, **kwargs):
    assert prompts[0][0]["content"].startswith("Be brief.")
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "assistant"]
    assert completions[0][1] == {"role": "tool", "name": "add", "content": "2.0"}
    assert environments[0].mood is Mood.CALM and target == [4]
    log_metric("calls", len(completions))
    return [sum(size for size, in env.db.execute("select * from steps")) + env._total() for env in environments]
'''


@pytest.fixture
def runtime_of(tmp_path):
    yield from runtimes(tmp_path)


def safe(**settings):
    return {"name": "tools", "expert": "reader", "seeds": 10, "held_out": 0} | settings


def task(runtime, id):
    return next(task for task in runtime.engine.spec.env.tasks("train") if task.id == id)


@pytest.mark.slow
def test_errors_go_back_to_the_model_and_the_harness_comes_free(runtime_of):
    runtime = runtime_of(SAFE, safe(), "agent.actions=text", "harness.mode=inline")
    code = play_one(runtime.engine, Script(), task(runtime, "0")).opening.split()[-1][
        :-1
    ]  # Each rollout draws the same.
    script = Script("dial 0", "dial one", "kick", "dial 1", "track dial", f"dial {code}")
    episode = play_one(runtime.engine, script, task(runtime, "0"))
    assert [turn.valid for turn in episode.turns] == [False, False, False, True, True, True]
    assert "ZeroDivisionError" in episode.turns[0].observation
    assert episode.turns[1].observation.startswith("code: Input should be a valid integer")
    assert episode.turns[4].observation.endswith("dial 1: Click.")
    assert (episode.won, episode.harness_calls) == (True, 1)
    assert episode.system.startswith("Open the safe.")


@pytest.mark.slow
def test_an_error_a_crash_and_a_hang_each_cost_one_episode_which_is_left_out(runtime_of):
    runtime = runtime_of(SAFE, safe(timeout=12))
    runtime.engine.spec.env._server._timeout = 2  # The start was given longer, for a busy machine.
    jobs = [(task(runtime, str(seed)), 0) for seed in range(9)]
    episodes = runtime.engine.play(jobs, ExpertAgent(runtime.engine.spec), runtime.experience)
    errors = {index: episode.error for index, episode in enumerate(episodes) if not episode.won}
    assert list(errors) == [3, 5, 7]
    assert "no safe" in errors[3] and "process ended" in errors[5] and "env.timeout" in errors[7]
    (group,) = Rewards(runtime.recipe.grpo).score([episodes], 1)
    assert [episode.reward for episode in group] == [1] * 6
    runtime.close()
    assert not [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", "7654"]]


@pytest.mark.slow
def test_a_class_and_a_reward_that_were_written_for_trl(runtime_of, tmp_path):
    prompt = json.dumps([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Reach 4."}])
    rows = 'Prompt;Target\n"{}";4\n'.format(prompt.replace('"', '""'))
    reward = f"grpo.rewards={{success: {{}}, seen: {{file: {tmp_path / 'safe.py'}}}}}"
    runtime = runtime_of(FOR_TRL, {"name": "tools", "withheld": ["jump"]}, reward, rows=rows)
    engine, rewards = runtime.engine, Rewards(runtime.recipe.grpo, runtime.engine.spec.env)
    assert [tool["function"]["name"] for tool in engine.spec.env.tools] == ["add"]
    runner = EpisodeRunner(engine.spec, EpisodeJob(engine.spec.env.tasks("train")[0], 0), runtime.experience)
    for reply in (None, call("add", step=2, why=""), Completion(assistant_message("Done."))):
        runner.resume(reply and [reply])
    rewards.score([[half := runner.episode]], 1)
    runner.close()
    assert (half.opening, half.ending, half.world) == ("Reach 4. Go.", "lost", None)
    assert half.rewards == {"success": 0.5, "seen": 4, "protect_wins": 0}
    assert rewards.state["seen"] == {"calls": 1}

    clumsy = play_one(engine, Script(call("ad", step=4), '<tool_call>{"name": "add"', call("add", step=4), "Done."))
    assert ([turn.valid for turn in clumsy.turns], clumsy.ending) == ([False, False, True, True], "won")
    for name in ("jump", "get_reward", "_total"):
        cheat = play_one(engine, Script(call("add", step=4), call(name), "Done."))
        assert (cheat.ending, cheat.score, cheat.reason) == ("flagged", 0, f"It called {name}, which is not on offer.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "override", "cause"),
    [
        (SAFE, "env.factory=Safe", "no class named 'Safe'"),
        (SAFE, "eval={tasks: {unseen: 1}}", "no 'unseen' tasks"),
        (SAFE.replace("code: int", "code"), "seed=0", "type hints"),
        (SAFE.replace("def dial", "def recall"), "seed=0", "action named recall"),
        (SAFE.replace("def dial", "def Dial"), "agent.actions=text", "Set agent.actions=tools"),
        (SAFE.replace("self, seed", "self, seed, size"), "seed=0", "reset raised TypeError.*size"),
        (SAFE.replace("self.won", "self.open"), "sft.demonstrations=1", "Nothing gives an episode a score"),
    ],
    ids=range(7),
)
def test_a_class_that_cannot_work_is_refused_at_once(runtime_of, source, override, cause):
    with pytest.raises(localrl.InputError, match=cause):
        runtime_of(source, safe(), override)


def test_prompts_go_to_the_model_as_they_are_and_trls_rewards_get_their_columns(runtime_of, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numpy\nfrom trl.rewards import think_format_reward\n"
        "async def mine(completions, Answer, code, scale, **kwargs):\n"
        "    assert completions == ['note it: 7', 'It is 8.'] and kwargs['prompts'] == ['3 + 4?'] * 2\n"
        "    assert code == ['007'] * 2 and kwargs['trainer_state'].global_step == 0\n"
        "    return [numpy.float32(Answer[0] * scale), None]\n"
    )
    override = f"grpo.rewards={{success: {{}}, mine: {{file: {tmp_path / 'mine.py'}, scale: 2}}}}"
    runtime = runtime_of("", {"name": "prompts"}, override, rows="question,answer,code\n3 + 4?,7,007\n")
    right, wrong = Script("note it: 7"), Script("It is 8.")
    group = [play_one(runtime.engine, script) for script in (right, wrong)]
    assert right.requests[0].messages[1:] == [{"role": "user", "content": "3 + 4?"}]
    Rewards(runtime.recipe.grpo, runtime.engine.spec.env).score([group], 1)
    assert [episode.reward for episode in group] == [15, 0]

    lacking = runtime_of("", {"name": "prompts"}, override, rows="prompt,answer\n3 + 4?,7\n")
    with pytest.raises(localrl.InputError, match="mine takes 'code', which needs a setting or a column"):
        Rewards(lacking.recipe.grpo, lacking.engine.spec.env)


def test_a_call_in_a_prompt_is_never_dropped(runtime_of):
    prompt = [{"role": "assistant", "content": "", "function_call": {"name": "f"}}, {"role": "user", "content": "Go."}]
    with pytest.raises(localrl.InputError, match="row 1: it has the old 'function_call'"):
        runtime_of("", {"name": "prompts"}, rows=f'prompt\n"{prompt}"\n')


def test_prompts_can_have_the_harness_and_a_verdict_of_their_own(runtime_of):
    source = "def polite(completions, **kwargs): return ['please' in text for text in completions]"
    runtime = runtime_of(source, {"name": "prompts", "verdict": "polite"}, "harness.mode=inline", rows="prompt\nAsk.\n")
    episode = play_one(runtime.engine, Script(call("recall", query="manners"), "Tea, please."))
    assert (episode.won, episode.harness_calls) == (True, 1)


def test_held_out_rows_do_not_depend_on_their_order_and_copies_stay_together(runtime_of):
    def held_out(numbers):
        rows = "prompt,answer\n" + "".join(f"Say {n}.,{n}\n" for n in numbers)
        env = runtime_of("", {"name": "prompts"}, "env.held_out=0.25", rows=rows).engine.spec.env
        seen, train = ({task.row["answer"] for task in env.tasks(split)} for split in ("seen", "train"))
        assert (len(seen), len(train), seen & train) == (5, 15, set())
        return seen

    assert held_out(range(20)) == held_out([*reversed(range(20)), *range(20)])


def test_copies_of_a_row_add_weight_in_training_and_are_held_out_once(runtime_of):
    rows = "prompt,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(20)) * 3
    env = runtime_of("", {"name": "prompts"}, "env.held_out=0.25", "env.validation_tasks=4", rows=rows).engine.spec.env
    seen, validation, train = (env.tasks(split) for split in ("seen", "validation", "train"))
    assert (len(seen), len(validation), len(train)) == (5, 4, 3 * 11)
    assert len({*seen, *validation, *train}) == 20


@pytest.mark.slow
def test_a_score_that_a_tool_sets_is_found_and_one_that_raises_loses_its_episode(runtime_of):
    source = SAFE.replace("self.won = self.code / code == 1", "self.reward = getattr(self, 'won', code)")
    source = source.replace(
        'class Environment:\n    """Open the safe."""', "@dataclass\nclass Environment:\n    key: int = 7"
    )
    runtime = runtime_of(f"from dataclasses import dataclass\n{source}", safe())
    episode = play_one(runtime.engine, Script(call("dial", code=1), "Done."), task(runtime, "0"))
    assert episode.won and "key" not in episode.system
    runtime = runtime_of(FOR_TRL, {"name": "tools"}, rows="prompt,target\nReach it.,0\n")
    crashed = play_one(runtime.engine, Script("Done."))
    assert crashed.ending == "lost" and "get_reward raised ZeroDivisionError" in crashed.reason


@pytest.mark.slow
def test_class_methods_are_tools_as_in_trl_and_a_huge_result_is_cut(runtime_of):
    source = '''
class Environment:
    def reset(self):
        return "Read."

    @classmethod
    def dump(cls):
        """Show it all."""
        return "start" + "x" * 50_000_000 + "end"

    @staticmethod
    def helper(): ...

    @property
    def won(self):
        return 1 / 0
'''
    runtime = runtime_of(source, {"name": "tools"})
    assert [tool["function"]["name"] for tool in runtime.engine.spec.env.tools] == ["dump"]
    episode = play_one(runtime.engine, Script(call("dump"), "Done."))
    result = episode.turns[0].observation
    assert len(result) < 200_100 and result[:5] + result[-3:] == "startend" and "characters left out" in result
    assert episode.ending == "lost" and "ZeroDivisionError" in episode.reason


@pytest.mark.slow
def test_our_own_imports_do_not_count_against_the_timeout(runtime_of):
    slow_disk = """
import sys, time
class Slow:
    def find_spec(self, name, *rest):
        time.sleep(2.1 * (name == "transformers"))
if "worker" in sys.argv[0]:
    sys.meta_path.insert(0, Slow())
"""
    assert runtime_of(slow_disk + SAFE, safe(timeout=2)).engine.spec.env.tools


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "returned", "opening"),
    [
        ("question", "None", "Reach 4."),
        ("query", "None", "Reach 4."),
        ("question", '" Go."', "Reach 4. Go."),
        ("question", '"Q: " + kwargs["question"]', "Q: Reach 4."),
        ("query", '"Guess my query."', "Guess my query."),
    ],
)
def test_a_class_gets_its_prompt_from_a_question_column_unless_it_words_the_task(runtime_of, column, returned, opening):
    runtime = runtime_of(FOR_TRL.replace('" Go."', returned), {"name": "tools"}, rows=f"{column},target\nReach 4.,4\n")
    assert play_one(runtime.engine, Script()).opening == opening


def test_the_tools_of_rows_are_not_dropped_in_silence(runtime_of, capsys):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    runtime_of("", {"name": "prompts"}, rows=[{"prompt": "1 + 1?", "tools": tools}, {"prompt": "2 + 2?"}])
    assert "`tools` of 1 rows are not shown" in capsys.readouterr().err


def test_prompts_that_are_too_long_are_counted_before_any_is_played(runtime_of, capsys):
    rows = [{"prompt": "tea " * count} for count in (1, 2, 300, 400)]
    spec = runtime_of("", {"name": "prompts"}, "agent.max_reply_tokens=10", rows=rows).engine.spec
    chat = ChatFormat(small_tokenizer(["tea tea"]))
    needed = len(chat.prompt(messages_of(rows[-1]["prompt"]))) + 10
    count_long_prompts(spec, chat, needed)
    assert not capsys.readouterr().err
    count_long_prompts(spec, chat, needed - 1)
    assert "1 of 4 training tasks" in capsys.readouterr().err
    count_long_prompts(spec, chat, 100)
    assert all(part in error for error in [capsys.readouterr().err] for part in ("2 of 4", f"max_length={needed}"))
    with pytest.raises(localrl.InputError, match="4 of 4"):
        count_long_prompts(spec, chat, 11)
    with pytest.raises(localrl.InputError, match="row 1: its prompt is over the limit"):
        runtime_of("", {"name": "prompts"}, rows=[{"prompt": "x" * 2_000_000}])


@pytest.mark.parametrize(("name", "file"), [("own-tools", "refunds.py"), ("own-prompts", "data/sums.jsonl")])
def test_init_writes_an_example_that_runs(apprentice, tmp_path, name, file):
    recipe = localrl.init(name, tmp_path / "mine")
    assert name != "own-tools" or len((tmp_path / "mine" / file).read_text().splitlines()) <= 40
    small = [f"model.name={apprentice}", "model.max_length=2048", "agent.max_reply_tokens=99", "export=null"]
    summary = localrl.run(recipe, small, tmp_path / "run", smoke=True)
    assert summary["eval"]["grpo"]["episodes"] == 2


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which?", "instruction": "Choose.", "input": "Tea or milk."},
        {"input": "Tea?", "context": ["It is late."], "system_prompt": "Be kind."},
        {"instruction": "And now?", "history": [["Tea?", "Yes."]], "system": "Be kind."},
    ],
)
def test_a_row_gives_sft_and_grpo_the_same_prompt(row):
    row = Row(Path("rows.jsonl"), 1, row | {"output": "Tea."})
    assert messages_of(prompted_task(row, True).row["prompt"]) == transcript_of(row).messages[:-1]


def test_an_instruction_never_hides_the_question():
    def prompt_of(**row):
        return prompted_task(Row(Path("rows.jsonl"), 1, row), True).row["prompt"]

    assert prompt_of(question="2 + 2?", instruction="Give a number.") == "Give a number.\n\n2 + 2?"
    with pytest.raises(ValueError, match="both an 'instruction' and a 'prompt'"):
        prompt_of(prompt="2 + 2?", instruction="Give a number.")


def test_a_call_in_a_prompt_never_loses_its_arguments():
    with pytest.raises(ValueError, match="'parameters' in place of 'arguments'"):
        from_wire({"role": "assistant", "tool_calls": [{"name": "ls", "parameters": {"path": "."}}]})
