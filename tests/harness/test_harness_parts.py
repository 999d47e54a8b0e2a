"""The harness's optional parts: the window's policy, the check, the nudge and the skills."""

import json

import pytest

from localrl.harness.context import CHECK, nudge
from localrl.harness.experience import Experience
from localrl.recipe.loading import resolve
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.search.attempts import attempt
from localrl.runtime.loading import Runtime
from tests.support.playing import Answering, Script, episode, household_engine, play_one, told_tasks


@pytest.fixture
def sums(tmp_path):
    """Opens tasks with a hidden answer, under a harness."""
    (tmp_path / "sums.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n}+0?", "answer": n}) for n in range(1, 9)))

    def evaluator(**harness):
        env = {"name": "prompts", "tasks": str(tmp_path / "sums.jsonl")}
        recipe = resolve({"model": {"name": "none"}, "env": env, "harness": harness, "eval": {"temperature": 1.0}})
        with Runtime(recipe) as runtime:
            return runtime.evaluator(recipe.harness)

    return evaluator


def test_older_results_can_be_cut_to_a_line():
    script = Script("go bed", "go desk", "track", "go sofa", "go table")
    played = play_one(household_engine(harness={"window": 1, "older": "shorten"}), script)
    first, second = played.turns[2].observation.split("\n", 1)
    assert script.requests[3].messages[-1]["content"] == played.turns[2].observation
    assert [message["content"] for message in script.requests[4].messages[-5:]] == [
        played.turns[1].observation,
        "track",
        f"{first} [{len(second) + 1} more characters]",
        "go sofa",
        played.turns[3].observation,
    ]


def test_the_check_comes_once_costs_no_step_and_the_second_answer_counts(sums):
    engine = sums(check_before_finishing=True)
    task = engine.spec.env.tasks("train")[0]
    right = str(task.row["answer"])
    mended, spoiled = (play_one(engine, Script(*lines), task) for lines in (("0", right, "0"), (right, "0")))
    assert (mended.won, spoiled.won) == (True, False)
    assert [turn.observation for turn in mended.turns] == [CHECK, ""]
    assert play_one(sums(), Script(right, "0"), task).won


@pytest.mark.parametrize(
    ("steps", "nudged"),
    [
        (["a", "a"], False),
        (["b", "a", "a", "a"], True),
        (["a", "b"] * 3, True),
        (["a", "b", "a", "b", "a"], False),
        (["a", "a", "a", "b"], False),
        ([("a", "1"), ("a", "2"), ("a", "3")], False),
        ([], False),
    ],
)
def test_a_loop_is_the_same_steps_with_the_same_results(steps, nudged):
    assert bool(nudge(episode(*steps).turns, 3)) == nudged


def test_the_nudge_is_shown_while_the_loop_lasts_and_only_if_asked_for():
    for harness, expected in (({"nudge_after": 2}, [False, False, True, False]), ({}, [False] * 4)):
        script = Script("go bed", "go bed", "go desk")
        play_one(household_engine(harness=harness), script)
        assert ["Try something else" in str(request.messages) for request in script.requests] == expected


def test_skills_come_only_from_verified_wins_and_never_from_the_same_task():
    engine = household_engine(harness={"mode": "off", "skills": 1})
    first, *others = told_tasks(engine)
    similar = next(task for task in others if task.id.split("/")[1] == first.id.split("/")[1])
    won = play_one(engine, ExpertAgent(engine.spec), first)
    for ending in ("lost", "out_of_steps", "flagged", "vetoed", "failed"):
        won.ending = ending
        assert not engine.learn(Experience(), [won]).entries
    won.ending = "won"
    assert all(e.kind != "solution" for e in household_engine().learn(Experience(), [won]).entries)
    library = engine.learn(Experience(), [won, play_one(engine, ExpertAgent(engine.spec), others[-1])])

    def prompt(engine, task):
        play_one(engine, script := Script(), task, library)
        return script.requests[0].messages[1]["content"]

    solution = "\n".join([won.opening, *(f"> {turn.action.text}" for turn in won.turns)])
    assert prompt(engine, similar).endswith(f"Solved before:\n{solution}")
    assert solution not in prompt(engine, first) and solution not in prompt(household_engine(), similar)


def test_a_skill_keeps_repeated_steps():
    (solution,) = (
        household_engine(harness={"mode": "off", "skills": 1})
        .learn(Experience(), [episode("up", "up", won=True)])
        .entries
    )
    assert solution.text.endswith("> up\n> up")


def test_one_action_can_be_taken_away():
    spec = household_engine(harness={"without": ["note"]}).spec
    assert spec.harness_actions == ["track", "commit", "recall"] and "note" not in spec.system
    play_one(household_engine(harness={"mode": "always_on", "without": ["recall"]}), script := Script())
    assert list(script.requests[0].shown) == ["belief", "progress"]


def test_attempts_do_not_peek_at_hidden_tests(sums):
    engine = sums(attempts={"retries": 1})
    task = engine.spec.env.tasks("train")[0]
    right = str(task.row["answer"])
    agent = Answering(lambda request: "Doubt it." if request.max_tokens else "0" if request.episode.guidance else right)
    assert not attempt(engine, [EpisodeJob(task, 0)], agent, Experience(), lambda episode: None)[0].won

    answers = iter([right, "0"])
    agent = Answering(lambda request: next(answers) if not request.question else "A=5 B=5")
    engine = sums(attempts={"best_of": 2}, verify={"candidates": 1})
    attempt(engine, [EpisodeJob(task, 0)], agent, Experience(), lambda episode: None)
    lines = agent.requests[-1].messages[1]["content"].splitlines()
    assert [line.partition(":")[0] for line in lines] == ["Attempt A", "Task", "Action", "Attempt B", "Task", "Action"]
