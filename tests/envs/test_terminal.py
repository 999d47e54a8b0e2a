"""Terminal tasks, and the tools."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.envs.terminal.grading import read_reward
from localrl.envs.terminal.inside.checker import decode, encode
from localrl.harness.experience import Experience
from localrl.recipe.harness import HarnessSettings
from tests.support.playing import Answering, call, play_one
from tests.support.terminal import FIX, attempt, expert_plays, needs_bubblewrap, terminal_engine, write_task

pytestmark = needs_bubblewrap


def test_the_tools_and_what_belief_makes_of_them(tmp_path):
    engine = terminal_engine(write_task(tmp_path), view_lines=2)
    episode = attempt(
        engine,
        "seq 5 > n.txt; echo sorry; exit 3",
        call("view", path="n.txt", line=3),
        call("search", pattern="a [-+] b"),
        call("edit", path="calc.py", old="a - b", new="a +"),
        call("edit", path="calc.py", old="a", new="c"),
        call("view", path="calc.py"),
        call("edit", path="calc.py", old="a - b", new="a + b"),
        call("edit", path="new/a $(b).json", new="{}"),
        call("track", query=""),
    )
    shell, view, search, broken, vague, unchanged, edit, new, belief, _ = (turn.observation for turn in episode.turns)
    assert episode.opening == "Make add in calc.py add.\n\nYou are in /app.\n[files: calc.py, test_visible.py]"
    assert shell == "[exit 3]\nsorry\n[created: n.txt]"
    assert view == "[n.txt: lines 3-4 of 5]\n3\n4"
    assert search == "[1 matches]\ncalc.py:2:    return a - b"
    assert "reverted. SyntaxError" in broken and "line 2" in broken
    assert "occurs 3 times" in vague
    assert unchanged.endswith("return a - b")
    assert (edit, new) == ("[changed: calc.py]", "[created: new, new/a $(b).json]")
    assert {"calc.py: changed", "n.txt: created", "test_visible.py: a file, unchanged"} < set(belief.splitlines())
    assert "exit 3: exit 3, sorry" in belief
    assert episode.won


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}])
def test_a_task_folder_reads_the_same_however_it_was_saved(tmp_path, options):
    engine = terminal_engine(write_task(tmp_path / "tasks/one", **options).parent, check_tasks=1)
    (episode,) = expert_plays(engine, engine.spec.env.tasks("train"))
    assert (episode.won, episode.task.id) == (True, "tasks/one")
    assert episode.opening.startswith("Make add in calc.py add.\n\n")


@pytest.mark.parametrize(
    ("text", "score"),
    [("1\r\n", 1), ("1e-1", 0.1), ('{"reward": 0.5, "time": 9}', 0.5), ("nan", None), ("", None), ('{"a": []}', None)],
)
def test_scores(text, score):
    assert read_reward(text) == score


@pytest.mark.slow
def test_with_no_sandbox_it_runs_only_if_told_to_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(localrl.InputError, match=r"no bwrap.*env.sandbox=unsafe-none"):
        terminal_engine(write_task(tmp_path))
    engine = terminal_engine(tmp_path, sandbox="unsafe-none")
    episode = attempt(engine, "ls /app/calc.py", FIX)
    assert (episode.won, episode.turns[0].observation) == (True, "[exit 0]\n/app/calc.py")
    assert not attempt(engine, "true").won
    assert "There is no sandbox" in capsys.readouterr().err


@pytest.mark.slow
def test_generated_tasks_are_seeded_and_each_family_is_won_by_its_solution_alone():
    engine = terminal_engine(generated=200, held_out=0.2)
    env = engine.spec.env
    assert env.tasks("seen") == terminal_engine(generated=200, held_out=0.2).spec.env.tasks("seen")
    assert env.tasks("seen") != terminal_engine(generated=200, held_out=0.2, seed=1).spec.env.tasks("seen")

    def family(task):
        contents = env.contents(task)
        text = contents.moves[-1].argument if task.kind == "chore" else contents.files[contents.tests.path].content
        return "".join(filter(str.isalpha, text[:7] if task.kind == "chore" else text.split('"""')[1]))

    trained, unseen = ({family(task): task for task in env.tasks(split)} for split in ("train", "unseen"))
    assert (len(trained), len(unseen), trained.keys() & unseen.keys()) == (13, 5, set())
    tasks = [*trained.values(), *unseen.values()]
    episodes = expert_plays(engine, tasks)
    assert [episode.ending for episode in episodes] == ["won"] * 18
    assert {attempt(engine, task=task).ending for task in tasks} == {"lost"}


@pytest.mark.slow
def test_humaneval(public_data):
    """Every eighth task, and those whose tests call the prompt's helpers. `benchmarks/humaneval.py` runs all."""
    engine = terminal_engine(public_data / "coding/HumanEval.jsonl")
    every = [*engine.spec.env.tasks("train"), *engine.spec.env.tasks("validation")]
    tasks = {int(task.id.partition("/")[2].partition("-")[0]): task for task in every}
    assert sorted(tasks) == list(range(164))
    chosen = [tasks[number] for number in (*range(0, 164, 16), 38, 50)]
    assert [episode.ending for episode in expert_plays(engine, chosen)] == ["won"] * len(chosen)
    assert not attempt(engine, task=tasks[38]).won


def test_mbpp_rows_with_objects_changed_arguments_and_errors(tmp_path):
    code = (
        "import math\r\nclass Node:\r\n  def __init__(self, n): self.n = n\r\n"
        "def sum(node, seen):\r\n  seen.append(node.n)\r\n  return math.sqrt(node.n + node.next.n)"
    )
    row = {
        "Task_ID": 7,
        "text": "Add two nodes.",
        "code": code,
        "test_setup_code": "root, seen = Node(1), []\r\nroot.next = Node(3)",
        "test_list": ["assert math.isclose(sum(root, seen), 2)", "assert seen == [1]"],
        "challenge_test_list": ["try: sum(Node(1), [])\nexcept AttributeError: pass\nelse: assert False"],
    }
    (tmp_path / "mbpp.json").write_text(json.dumps([row]))
    engine = terminal_engine(tmp_path / "mbpp.json", check_tasks=1)
    (episode,) = expert_plays(engine, engine.spec.env.tasks("train"))
    assert episode.won
    assert "math.isclose" in episode.opening and "seen == [1]" not in episode.opening


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(
    st.recursive(
        SCALARS | st.fractions() | st.sets(SCALARS, max_size=2),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.tuples(SCALARS), inner),
        max_leaves=6,
    )
)
def test_values_cross_between_tests_and_solution_unchanged(value):
    crossed = decode(json.loads(json.dumps(encode(value, None))), None)
    assert (crossed, type(crossed)) == (value, type(value))


def test_the_harness_s_options_work_with_tool_calls_in_the_sandbox(tmp_path):
    harness = HarnessSettings(
        verify={"candidates": 2, "only_irreversible": True}, check_before_finishing=True, skills=1
    )
    engine = terminal_engine(write_task(tmp_path)).under(harness)

    def answer(request):
        if request.question:
            return request.question.answer([9 * ("sed" in action.text) for action in request.question.candidates])
        turn = len(request.episode.turns)
        fix = call("shell", command=FIX if request.temperature else "rm calc.py")
        return [call("view", path="calc.py"), fix, "Done.", "Done."][turn]

    episode = play_one(engine, Answering(answer))
    assert episode.won and not episode.told_won
    assert [turn.choice and turn.choice.calls for turn in episode.turns] == [None, 1, 0, 0]
    (solution,) = (entry for entry in engine.learn(Experience(), [episode]).entries if entry.kind == "solution")
    assert solution.text.splitlines()[1:] == [
        '> view {"path": "calc.py"}',
        f'> shell {{"command": "{FIX}"}}',
        "> Done.",
    ]
