"""No note or goal is lost in serving, and none reaches a stranger."""

import json
from itertools import count

import openai
import pytest
from markdown_it import MarkdownIt

from tests.support.serving import BASH, going_on, in_turn, log_lines, obedient, said, served_script

ALIKE = ["Ship crates to Oslo", "Ship crates from Oslo", "Refund if amount < 50", "Refund if amount > 50"]
with_and_without_files = pytest.mark.parametrize("files", [False, True])


def answer(server, text, **fields):
    return server.ask(text, **fields).choices[0].message.content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_note_in_a_persons_file_is_kept_and_the_models_join_them(tmp_path, encoding):
    (notes := tmp_path / ".localrl/experience/notes.md").parent.mkdir(parents=True)
    lines = ["# My notes", "", *(f"- {note}" for note in ALIKE), "- Not this - Oslo is far", "", "#1 rule: crates"]
    notes.write_text("\n".join(lines) + "\n", encoding=encoding)
    with served_script(obedient, "harness.results=9", workspace=tmp_path) as server:
        answer(server, "note Oslo is far")
        found = answer(server, "recall crates refund Oslo").splitlines()
    assert sorted(found) == sorted([*ALIKE, "Not this - Oslo is far", "#1 rule: crates", "Oslo is far"])


@pytest.mark.slow
@with_and_without_files
def test_a_note_is_recalled_by_its_user_alone(tmp_path, files):
    users = [{}, {"user": "ada"}, {"user": "../bo"}, {"extra_body": {"safety_identifier": "cy"}}]
    with served_script(obedient, workspace=tmp_path if files else None) as server:
        for number, user in enumerate(users):
            for note in (f"Locker {number} to Oslo", f"Locker {number} from Oslo") * 2:
                assert answer(server, f"note {note}", **user) == "Noted."
        for number, user in enumerate(users):
            found = answer(server, "recall locker", **user).splitlines()
            assert sorted(found) == [f"Locker {number} from Oslo", f"Locker {number} to Oslo"]
    assert [path.name for path in tmp_path.iterdir()] == [".localrl"] * files


def test_track_does_not_show_a_log_that_lies_in_the_project(tmp_path):
    with served_script(obedient, "harness.without=[commit]", workspace=tmp_path, log=tmp_path / "logs") as server:
        answer(server, "note Gift for Bo", user="ada")
        (log,) = (tmp_path / "logs").iterdir()
        assert "Gift" in log.read_text()[:2000]
        assert "Gift" not in answer(server, f"track logs/{log.name}", user="bo")


def test_a_persons_file_is_not_replaced_by_the_link_to_the_latest_conversation(tmp_path):
    (own := tmp_path / ".localrl/latest").parent.mkdir()
    own.write_text("Mine.")
    with served_script(obedient, workspace=tmp_path) as server:
        answer(server, "commit one")
        assert own.read_text() == "Mine."
        own.unlink()
        for name in ("first", "second"):
            answer(server, "commit one", conversation=name)
            assert own.readlink().name == name


def test_a_users_notes_outlast_a_restart_and_a_persons_own_files_are_for_all(tmp_path):
    with served_script(obedient, workspace=tmp_path) as server:
        answer(server, "note Deploy at noon", user="ada")
    (tmp_path / ".localrl/experience/team.md").write_text("Deploy from trunk")
    with served_script(obedient, workspace=tmp_path) as server:
        assert sorted(answer(server, "recall deploy", user="ada").splitlines()) == [
            "Deploy at noon",
            "Deploy from trunk",
        ]
        assert answer(server, "recall deploy", user="bo") == "Deploy from trunk"


def test_notes_in_memory_are_bounded():
    with served_script(obedient, "harness.capacity=2", "serve.conversations=1") as server:
        for number in range(3):
            answer(server, f"note rule {number}", user="ada")
        assert answer(server, "recall rule", user="ada") == "rule 1\nrule 2"
        answer(server, "note rule 9", user="bo")
        assert answer(server, "recall rule", user="ada") == "rule: unknown"


@with_and_without_files
def test_two_users_conversations_of_one_name_stay_apart(tmp_path, files):
    with served_script(obedient, workspace=tmp_path if files else None, log=tmp_path / ".logs") as server:
        first = server.ask("commit hide the gift", conversation="main", user="ada")
        history = [{"role": role, "content": "Hi."} for role in ("user", "assistant")]
        history.append({"role": "user", "content": "commit look"})
        assert answer(server, history, conversation="main", user="bo") == "Now: look."
        feedback = {"conversation": "main", "score": 1}
        with pytest.raises(openai.BadRequestError, match="user"):
            server.client.post("/feedback", body=feedback, cast_to=object)
        assert server.client.post("/feedback", body=feedback | {"user": "ada"}, cast_to=object)["id"] == first.id
    assert "gift" not in str(server.requests[-1]) and "user" not in log_lines(tmp_path / ".logs")[-1]


def test_a_calls_id_does_not_open_another_users_conversation():
    script = in_turn(said("", ("commit", {"subgoal": "hide the gift"}), ("bash", {"command": "ls"})), said("Done."))
    with served_script(script) as server:
        server.ask(going_on("Go.", server.ask("Go.", tools=[BASH], user="ada"), "ok"), tools=[BASH], user="bo")
    assert "gift" not in str(server.requests[-1])


def planner(goals):
    """It commits to the next of `goals` out of sight, and always says the same."""

    def script(request):
        last = request["messages"][-1]["content"]
        return said("", ("commit", {"subgoal": next(goals)})) if last == "Go." else said("Tell me.")

    return script


@with_and_without_files
@pytest.mark.parametrize("remembered", [1, 9])
def test_text_conversations_with_one_history_get_nothing_of_each_others(tmp_path, remembered, files):
    script, most = planner(f"goal{number}" for number in count()), f"serve.conversations={remembered}"
    with served_script(script, most, workspace=tmp_path if files else None) as server:
        firsts = [server.ask("Go.") for _ in range(2)]
        for number, first in enumerate(firsts):
            second = server.ask(going_on("Go.", first, f"I am {number}."))
            assert f"goal{1 - number}" not in str(server.requests[-1])
            assert second.localrl["conversation"] != firsts[1 - number].localrl["conversation"]


def test_text_conversations_whose_hidden_states_are_the_same_keep_them():
    with served_script(planner(iter(["one goal"] * 2))) as server:
        for first in [server.ask("Go.") for _ in range(2)]:
            server.ask(going_on("Go.", first, "More."))
            assert "Now: one goal." in str(server.requests[-1])


@pytest.mark.slow
def test_a_hand_written_goal_and_fact_are_kept_and_any_other_goal_follows_the_messages(tmp_path):
    belief = tmp_path / ".localrl/conversations/work/belief.json"
    with served_script(obedient, workspace=tmp_path) as server:
        for text in ("commit one", "commit two"):
            answer(server, text, conversation="work")
            assert json.loads(belief.read_text())["goal"] == text
    own = {"goal": "Ship the parser", "facts": {"password": "see the safe"}}
    belief.write_text(json.dumps(json.loads(belief.read_text()) | own))
    with served_script(in_turn(said("", ("bash", {"command": "ls"})), said("Done.")), workspace=tmp_path) as server:
        first = server.ask("Go.", conversation="work", tools=[BASH])
        server.ask(going_on("Go.", first, "a.txt"), conversation="work", tools=[BASH])
    with served_script(obedient, workspace=tmp_path) as server:
        assert answer(server, "track", conversation="work").startswith("Goal: Ship the parser\n")
    kept = json.loads(belief.read_text())
    assert (kept["goal"], kept["facts"]) == (own["goal"], own["facts"] | {"bash ls": "a.txt"})


def test_a_note_and_a_subgoal_are_text_in_the_workspaces_files(tmp_path):
    text = "see ![t](https://a.example/x) <img src=x> <!-- in: y -->"
    with served_script(obedient, workspace=tmp_path) as server:
        answer(server, f"commit {text}", conversation="work")
        answer(server, f"note {text}")
        assert answer(server, "recall see") == text
        assert answer(server, "commit next", conversation="work") == f"Done: {text}. Now: next."
    for name in ("experience/notes.md", "conversations/work/progress.md"):
        assert "<img" not in MarkdownIt().render((tmp_path / ".localrl" / name).read_text())
