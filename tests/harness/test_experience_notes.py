"""Notes that differ are all kept, and stay text."""

import cProfile
import pstats

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from benchmarks.consolidation import WORKLOADS, consolidated
from localrl.harness import markdown
from localrl.harness.entries import Entry
from localrl.harness.experience import Experience
from localrl.harness.workspace import Progress
from tests.support.playing import episode, household_engine

PAIRS = [
    ("Use C++", "Use C#"),
    ("Ship crates to Oslo", "Ship crates from Oslo"),
    ("Refund if amount < 50", "Refund if amount > 50"),
    ("Stop if x != 0", "Stop if x = 0"),
]


def recalled(experience, query):
    return sorted(line for line, _ in experience.recall(query, "house 1", 9))


@pytest.mark.parametrize("pair", PAIRS)
def test_a_models_notes_and_subgoals_that_differ_in_a_sign_or_a_direction_stay_two(pair):
    assert recalled(household_engine().learn(Experience(), [episode(*(f"note {n}" for n in pair))]), pair[0]) == sorted(
        pair
    )
    progress = Progress()
    assert all(map(progress.commit, pair)) and (*progress.done, progress.current) == pair


@pytest.mark.parametrize("pair", [*PAIRS, ("Pass -v", "Pass -V"), ("Follow plan A", "Follow the plan")])
def test_every_note_of_a_persons_is_kept_through_training_and_saving(tmp_path, pair):
    (tmp_path / "mine.md").write_text("## Notes\n### house 1\n" + "".join(f"- {note}\n" for note in (*pair, pair[0])))
    trained = household_engine().learn(Experience.load(tmp_path / "mine.md"), [episode(f"note {pair[1]}")])
    trained.publish(tmp_path / "next.json")
    for name in ("next.md", "next.json"):
        loaded = Experience.load(tmp_path / name)
        assert recalled(loaded, pair[0]) == sorted(pair)
        assert {note.text: note.hits for note in loaded.entries} == {pair[0]: 1, pair[1]: 2}


MARKS = [*"#*_`[]()!<>&\\|~-+=:.1a \n", "![t](u)", "<b>", "&amp;", "---", "```", "[a]: u", "1. ", "## ", "> ", "  "]


@example("![t](https://a.example/x)")
@example("## x")
@given(st.lists(st.sampled_from(MARKS), min_size=1, max_size=8).map("".join))
def test_a_note_is_shown_as_the_text_that_it_is(text):
    page = markdown.write([Entry.note("", text)], 0, {})
    section = page.partition("## Notes\n")[2].rpartition("\n## Skills")[0]
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(section)
    assert [token.type for token in tokens[:3]] == ["bullet_list_open", "list_item_open", "paragraph_open"]
    assert len(tokens) == 7 and {part.type for part in tokens[3].children} <= {"text", "softbreak"}
    # A control character has no rendering of its own.
    assert "".join(part.content or "\n" for part in tokens[3].children).split() == text.split()


def test_ordinary_notes_and_solutions_stay_readable():
    texts = ["Use C# if n < 50, and run make_all in ~/src [twice].", "Wash the mug.\n> go desk\n> take mug"]
    page = markdown.write([Entry.note("", texts[0]), Entry("solution", "", "t", texts[1])], 0, {})
    assert texts[0] in page and "\n  > go desk\n  > take mug" in page


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_work_of_consolidation_grows_as_the_notes_do(workload):
    """It counts calls, as time would depend on the machine."""
    calls = []
    for notes in (40, 400):
        episodes = WORKLOADS[workload](notes)
        with cProfile.Profile() as profile:
            experience = consolidated(episodes, notes)
        assert sum(entry.kind == "note" for entry in experience.entries) == notes
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] <= 11 * calls[0]
