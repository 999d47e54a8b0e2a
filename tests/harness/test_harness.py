import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl import InputError
from localrl.envs.alfworld import text as alfworld
from localrl.envs.household.world import perceive
from localrl.harness.consolidation import consolidate
from localrl.harness.experience import Experience
from localrl.harness.workspace import Progress, Workspace
from localrl.recipe.harness import HarnessSettings
from localrl.records import Action
from tests.support.playing import episode


def learned(*episodes, start=None, capacity=100, reader=perceive):
    return consolidate(start or Experience(), episodes, reader, HarnessSettings(capacity=capacity))


def saw(place, items, house=1):
    return episode((f"go {place}", f"At the {place}: {items}."), opening=f"House {house}. Wash the mug.")


def recall(experience, query, scope="house 1"):
    return [line for line, _ in experience.recall(query, scope, 5)]


def test_track_follows_what_was_observed_and_nothing_else():
    workspace = Workspace(HarnessSettings(), Experience(), perceive)
    workspace.begin("House 1. Wash the mug.")

    def track(query):
        return workspace.call(Action.harness_call("track", query), [])[0]

    assert track("mug") == "mug: not seen"
    workspace.observe(Action.command("go"), "At the desk: pan.")
    assert track("mug") == "mug: not seen at desk"
    workspace.observe(Action.command("go"), "At the bed: mug, egg.")
    assert track("where is the mug?") == "mug is at bed"
    for observation in ("You take the mug.", "At the sink: nothing.", "The mug is clean."):
        workspace.observe(Action.command("go"), observation)
    assert track("") == "You are at sink\nmug is in hand, clean\ndesk: pan\nbed: egg\nsink: nothing"
    assert track("pantry") == "pantry: not seen at desk, bed, sink"


def test_track_and_recall_tell_which_places_of_the_room_are_left_to_search():
    def room(places):
        return f"Looking quickly around you, you see {places}.\n\nYour task is to: put a mug in safe."

    found = [(f"go to {place}", f"On the {place}, you see a mug 1.") for place in ("shelf 1", "sofa 1")]
    experience = learned(episode(*found, opening=room("a shelf 1, and a sofa 1")), reader=alfworld.perceive)
    workspace = Workspace(HarnessSettings(), experience, alfworld.perceive)
    workspace.begin(room("a desk 1, a shelf 2, a shelf 1, and a safe 1"))
    workspace.observe(Action.command("go to shelf 2"), "On the shelf 2, you see a pen 1.")

    def answer_to(name):
        return workspace.call(Action.harness_call(name, "mug"), [])[0]

    assert answer_to("track") == "mug: not seen\nNot searched: desk 1, shelf 1, safe 1"
    assert answer_to("recall") == "mug is often at shelf\nNot searched: shelf 1"
    workspace.observe(Action.command("go to shelf 1"), "On the shelf 1, you see a mug 3.")
    assert answer_to("recall") == "mug is often at shelf\nmug 3 is at shelf 1"


def test_progress_closes_and_reopens_subgoals():
    progress = Progress()
    assert [progress.commit(goal) for goal in ("find mug", "Find the mug", "wash mug")] == [True, False, True]
    assert progress.summary() == "Done: find mug. Now: wash mug."
    progress.commit("find mug")
    assert progress.summary() == "Done: wash mug. Now: find mug."


def test_recall_matches_whole_words_in_the_right_house_and_nothing_else():
    experience = learned(saw("desk", "pot, mug"), saw("bed", "mug", house=2), saw("sofa", "potato"))
    assert recall(experience, "where are the mugs?") == ["mug is at desk"]
    assert recall(experience, "mug", "house 2") == ["mug is at bed"]
    assert recall(experience, "pot") == ["pot is at desk"]
    assert recall(experience, "egg") == recall(experience, "the") == recall(experience, "mug", "house 3") == []


@given(st.text() | st.sampled_from(['"', "pot*", "NOT", "a OR", "scope:house", "'); DROP TABLE entries; --"]))
def test_a_query_is_never_read_as_syntax(query):
    assert recall(learned(saw("desk", "potato")), query) == []


def test_a_contradiction_corrects_a_hint():
    before = learned(saw("desk", "mug"), saw("desk", "mug"))
    assert recall(learned(saw("desk", "egg"), start=before), "mug") == []
    assert recall(learned(saw("bed", "mug"), start=before), "mug") == ["mug is at bed"]
    assert recall(before, "mug") == ["mug is at desk"]


def test_what_the_agent_moved_teaches_nothing_about_the_house():
    steps = ["At the desk: mug.", "You take the mug.", "At the desk: nothing.", "At the bed: nothing."]
    steps += ["You put the mug on the bed.", "At the bed: mug."]
    assert recall(learned(episode(*[("go", seen) for seen in steps])), "mug") == ["mug is at desk"]


def test_notes_are_merged_and_yield_to_sightings():
    noted = learned(episode("note the mug is on the sofa", "note Go to the sink to wash", "note go to sink, wash"))
    assert recall(noted, "mug") == ["the mug is on the sofa"]
    assert len(recall(noted, "sink")) == 1
    assert recall(learned(saw("sofa", "egg"), start=noted), "mug") == []
    assert recall(learned(saw("sofa", "mug"), start=noted), "mug") == ["mug is at sofa"]
    assert recall(learned(saw("desk", "mug"), episode("note mug is at bed")), "mug") == ["mug is at desk"]


def test_a_harness_answer_is_not_a_sighting():
    assert learned(episode(("track x", "At the desk: mug."))).entries == ()


def test_wins_teach_the_shortest_skill_and_losses_a_mistake():
    long = episode("go a", "take x", "put x", "take x", "go b", "wash x", won=True)
    short = episode("recall x", "go a", "go c", "take x", "!fly", "go b", "wash x", won=True)
    experience = learned(long, short, long, episode("!wash mug", "!wash mug"))
    assert set(recall(experience, "wash")) == {"wash: go, take, go, wash", "wash: repeating 'wash mug' did not help"}


def test_without_a_named_world_hints_are_ranked_tendencies():
    def visit(place, item):
        return episode(("go", f"On the {place}, you see a {item}."), opening="Your task is to: put a mug in desk.")

    visits = [visit("shelf 1", "mug 1"), *[visit("desk 2", "mug 3")] * 3, visit("shelf 1", "pen 1")]
    experience = learned(*visits, reader=alfworld.perceive)
    assert recall(experience, "mug", "") == ["mug is often at desk, shelf"]
    later = learned(*[visit("shelf 1", "pen 1")] * 20, start=experience, reader=alfworld.perceive)
    assert recall(later, "mug", "") == ["mug is often at desk"]


def test_a_full_store_takes_the_new_and_drops_notes_then_the_stale():
    experience = learned(saw("desk", "mug"), capacity=3)
    for batch in (saw("bed", "egg"), episode("note hurry up"), saw("sofa", "pan")):
        experience = learned(batch, start=experience, capacity=3)
    assert {entry.subject for entry in experience.entries} == {"mug", "egg", "pan"}
    experience = learned(episode("note slow down"), start=experience, capacity=3)
    assert recall(experience, "mug egg pan slow") == ["egg is at bed", "pan is at sofa", "slow down"]


def test_experience_survives_saving_and_a_newer_format_is_refused(tmp_path):
    experience = learned(saw("desk", "mug"), episode("note 雪 is cold"))
    experience.save(tmp_path / "e.json")
    assert Experience.load(tmp_path / "e.json").entries == experience.entries
    for text, cause in [('{"format": 99}', "newer"), ('{"format": 1, "entries": [{}]}', "entries.0.kind")]:
        (tmp_path / "e.json").write_text(text)
        with pytest.raises(InputError, match=cause):
            Experience.load(tmp_path / "e.json")
