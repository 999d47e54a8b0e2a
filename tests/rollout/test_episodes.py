from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl import RunError
from localrl.chat.tool_calls import assistant_message
from localrl.envs.household.world import Errand
from localrl.envs.protocol import EnvFailure
from localrl.harness.experience import Experience
from localrl.recipe.sft import SftSettings
from localrl.records import Task
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.demonstrations import demonstrate
from localrl.rollout.requests import Completion
from localrl.rollout.task_order import scheduled
from tests.support.playing import Script, household_engine, play_one


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    engine = household_engine()
    settings, folder = SftSettings(demonstrations=192), tmp_path_factory.mktemp("episodes")
    return demonstrate(engine, ExpertAgent(engine.spec), Experience(), settings, 0, folder)


def expert_plays(engine, split, experience):
    jobs = [(task, seed) for seed, task in enumerate(engine.spec.env.tasks(split)[:144])]
    return engine.play(jobs, ExpertAgent(engine.spec), experience)


def success(episodes):
    return fmean(episode.won for episode in episodes)


def test_held_out_tasks_are_in_seen_houses_but_never_trained_on():
    env = household_engine().spec.env
    errands = {s: [Errand.read(env.start(t).opening) for t in env.tasks(s)] for s in ("train", "seen", "unseen")}
    jobs = {split: {(e.house, e.kind, e.item) for e in found} for split, found in errands.items()}
    houses = {split: {errand.house for errand in found} for split, found in errands.items()}
    assert len(jobs["seen"]) == 144
    assert not jobs["seen"] & jobs["train"]
    assert houses["seen"] == houses["train"]
    assert not houses["unseen"] & houses["train"]
    assert [task.needed_calls for task in env.tasks("seen")] == [int(not errand.told) for errand in errands["seen"]]
    assert env.tasks("seen") == household_engine().spec.env.tasks("seen")
    assert env.tasks("seen") != household_engine(seed=1).spec.env.tasks("seen")


def test_recall_helps_only_where_earlier_episodes_have_been(taught):
    engine, (_, experience) = household_engine(), taught
    assert success(expert_plays(engine, "seen", experience)) > 0.95
    assert success(expert_plays(engine, "seen", Experience())) < 0.65
    assert success(expert_plays(engine, "unseen", experience)) < 0.65


def test_demonstrations_use_all_four_calls_and_are_not_padded(taught):
    won = [episode for episode in taught[0] if episode.won]
    turns = [turn for episode in won for turn in episode.turns]
    assert {turn.action.name for turn in turns if turn.harness} == {"track", "commit", "recall", "note"}
    assert all(turn.valid and not turn.useless for turn in turns)
    assert 2 < fmean(episode.harness_calls for episode in won) < 3


def test_experience_is_frozen_while_a_batch_runs():
    engine = household_engine(agent={"parallel": 1})
    task = engine.spec.env.tasks("train")[0]
    script, experience = Script("recall hurry", "note hurry up", "recall hurry"), Experience()
    batch = engine.play([(task, 0), (task, 1)], script, experience)
    assert {episode.turns[turn].observation for episode in batch for turn in (0, 2)} == {"hurry: unknown"}
    assert play_one(engine, script, task, engine.learn(experience, batch)).turns[0].observation == "hurry up"


def test_harness_calls_spend_steps_and_never_reach_the_environment():
    episode = play_one(household_engine(max_steps=4), Script("track", "commit a", "recall b", "note c", "go desk"))
    assert (episode.ending, episode.harness_calls) == ("out_of_steps", 4)
    assert all(turn.valid for turn in episode.turns)


@pytest.mark.parametrize(
    ("harness", "offered"),
    [
        ({"mode": "off"}, []),
        ({"mode": "always_on"}, ["commit", "note"]),
        ({"belief": False}, ["commit", "recall", "note"]),
        ({"progress": False}, ["track", "recall", "note"]),
        ({"experience": False}, ["track", "commit"]),
    ],
)
def test_modes_and_switches_decide_what_is_offered(harness, offered):
    verbs = ["track", "commit", "recall", "note"]
    episode = play_one(household_engine(harness=harness), Script(*(f"{verb} mug" for verb in verbs)))
    assert [verb for verb in verbs if verb in episode.system] == offered
    assert [turn.action.verb for turn in episode.turns if turn.valid] == offered


def test_always_on_shows_the_parts_once_each_turn(taught):
    engine, script = household_engine(harness={"mode": "always_on"}), Script("commit look", "go desk")
    play_one(engine, script, experience=taught[1])
    contents = [message["content"] for message in script.requests[-1].messages]
    assert all(part in contents[-1] for part in ("Belief:\nYou are at desk", "Progress:\nNow: look.", " is at "))
    assert "Belief" not in "".join(contents[:-1])
    assert success(expert_plays(engine, "seen", taught[1])) > 0.95


def test_with_the_harness_off_the_expert_has_to_search(taught):
    episodes = expert_plays(household_engine(harness={"mode": "off"}), "seen", taught[1])
    assert all(turn.valid and not turn.harness for episode in episodes for turn in episode.turns)
    assert 0.4 < success(episodes) < 0.8


def test_a_window_keeps_the_task_and_the_recent_turns():
    script = Script("go desk", "go bed", "go sofa")
    episode = play_one(household_engine(harness={"window": 2}), script)
    contents = [message["content"] for message in script.requests[-1].messages]
    assert contents[1:] == [episode.opening, "go bed", episode.turns[1].observation, "go sofa", contents[-1]]


@pytest.mark.parametrize(("window", "useless"), [(None, [1, 4, 6]), (1, [1, 6])])
def test_a_call_is_useless_only_if_its_answer_is_still_in_view(window, useless):
    script = Script("commit a b", "commit A b", "recall x", "go bed", "recall x", "note y", "note y")
    episode = play_one(household_engine(harness={"window": window}), script)
    assert [index for index, turn in enumerate(episode.turns) if turn.useless] == useless


def test_cut_off_and_empty_replies_are_invalid_and_a_run_of_them_ends_the_episode():
    script = Script("fly", "go desk", Completion(assistant_message("go bed"), cut_off=True), "", "fly", "go desk")
    episode = play_one(household_engine(agent={"max_invalid": 3}), script)
    assert episode.ending == "stuck"
    assert [turn.valid for turn in episode.turns] == [False, True, False, False, False]


def test_harness_calls_neither_break_nor_lengthen_a_run_of_invalid_actions():
    script = Script("fly", "go desk", "fly", "recall x", "commit a b", "fly", "fly", "go bed")
    episode = play_one(household_engine(agent={"max_invalid": 3}), script)
    assert episode.ending == "stuck"
    assert [turn.valid for turn in episode.turns] == [False, True, False, True, True, False, False]


def test_a_crashed_environment_costs_its_episode_and_a_run_of_crashes_stops_the_run(monkeypatch):
    engine = household_engine()
    start, good = engine.spec.env.start, engine.spec.env.tasks("train")[0]

    def flaky(task):
        if task != good:
            raise EnvFailure("no such game")
        return start(task)

    monkeypatch.setattr(engine.spec.env, "start", flaky)
    broken = [(Task(str(number), "put"), 0) for number in range(4)]
    episodes = engine.play([broken[0], (good, 0)], Script("go desk"), Experience())
    assert [(episode.ending, episode.error) for episode in episodes] == [("failed", "no such game"), ("lost", "")]
    with pytest.raises(RunError, match="no such game"):
        engine.play(broken, Script(), Experience())


@given(st.integers(1, 7), st.integers(1, 9), st.integers(0, 9))
def test_any_slicing_of_the_schedule_visits_each_task_once_a_lap(size, batch, seed):
    tasks = list(range(size))
    series = [task for step in range(size) for task in scheduled(tasks, step * batch, batch, seed)]
    assert series == scheduled(tasks, 0, size * batch, seed)
    assert all(sorted(series[lap * size :][:size]) == tasks for lap in range(batch))
