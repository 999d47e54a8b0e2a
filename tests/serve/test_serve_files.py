"""What the server keeps on disk: the workspace's files, and the log."""

import json
import subprocess

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.chat.wire import to_wire
from localrl.data.conversations import from_transcript
from localrl.data.demand import Predictor, RatedTurn, features, tier_for, words
from localrl.data.transcripts import read_transcripts
from localrl.harness.workspace import Progress
from localrl.runs.redaction import MASK, Redactor
from localrl.serve import project, workspace_files
from tests.support import commands
from tests.support.serving import BASH, going_on, in_turn, log_lines, obedient, said, scripted, served_script


def answer(server, text, conversation="work"):
    return server.ask(text, conversation=conversation).choices[0].message.content


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "src").mkdir()
    files = {
        "src/parser.py": "def parse(): ...",
        "README.md": "Hello",
        ".env": "A=1",
        ".gitignore": "*.out",
        "a.out": "x",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for command in ("init -q -b trunk", "add src", "-c user.name=t -c user.email=t@example.com commit -qm start"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    (tmp_path / "src/parser.py").write_text("def parse(): return 1")
    return tmp_path


def test_track_reads_the_project_and_its_git_status(repository):
    with served_script(obedient, workspace=repository) as server:
        whole, named, read = (answer(server, f"track {query}") for query in ("", "the parser", "src/parser.py"))
    assert "README.md, src/" in whole and "## trunk" in whole and " M src/parser.py" in whole
    assert ".localrl" not in whole
    assert named == "Files: src/parser.py\nGit status:\n M src/parser.py"
    assert "return 1" in read


def test_track_reads_nothing_hidden_ignored_or_outside(repository, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "file").write_text("private")
    (repository / "link").symlink_to(outside)
    for query in (".env", "a.out", "link", str(outside), f"../{outside.parent.name}/file", "--output=x; ls"):
        assert not any(text in project.describe(repository, query, Redactor()) for text in ("A=1", "private", "a.out:"))
    assert "no git repository" in project.describe(outside.parent, "", Redactor())


def test_a_persons_edits_count_at_once_and_outlast_a_restart(tmp_path):
    home = tmp_path / ".localrl"
    with served_script(obedient, workspace=tmp_path) as server:
        answer(server, "commit read the code")
        answer(server, "note The tests need make check")
        progress, belief = home / "latest/progress.md", home / "conversations/work/belief.json"
        assert "- [ ] read the code" in progress.read_text()
        progress.write_bytes(
            progress.read_bytes().replace(b"\n", b"\r\n") + b"* [ ] write docs\r\nAsk before deleting."
        )
        belief.write_text(json.dumps({"facts": {"database": "is read-only"}}), encoding="utf-8-sig")
        (home / "experience/mine.md").write_text("# Mine\n\nDeploy with\nthe blue script.\n\n- Never push on Fridays")
        assert answer(server, "track database") == "database: is read-only"
        assert answer(server, "recall deploy", "other") == "Deploy with the blue script."
        assert answer(server, "commit look", "other") == "Now: look."
    with served_script(obedient, workspace=tmp_path) as server:
        assert (
            answer(server, "commit mend it")
            == "Done: read the code. Now: mend it. Next: write docs. Ask before deleting."
        )
        assert answer(server, "recall tests") == "The tests need make check"


@pytest.mark.parametrize("text", ['{"facts": ', '{"facts": [1]}', '{"owner": "me"}', "[]", '{"format": 9}'])
def test_a_damaged_file_is_named_and_left_alone(tmp_path, text):
    with served_script(obedient, workspace=tmp_path) as server:
        answer(server, "commit start")
        (belief := tmp_path / ".localrl/latest/belief.json").write_text(text)
        with pytest.raises(openai.InternalServerError, match=r"belief\.json"):
            answer(server, "track x")
    assert belief.read_text() == text


GOALS = st.text(min_size=1).map(lambda text: " ".join(text.split())).filter(bool)


@given(st.lists(GOALS, max_size=3), GOALS, st.lists(GOALS, max_size=3))
def test_progress_survives_its_file(tmp_path_factory, done, current, planned):
    path, progress = tmp_path_factory.getbasetemp() / "progress.md", Progress(done, current, planned)
    path.write_text(workspace_files.progress_text(progress, path.with_name("none")))
    assert workspace_files.read_progress(path) == progress


SECRETS = [
    "sk-" + "proj-a1B2c3D4e5F6g7H8i9J0",
    "hf_" + "abcdefghijklmnopqrstuvwxyzABCDEFGH",
    "ghp_" + "0123456789abcdefghij0123456789abcdef",
    "AKIA" + "ABCDEFGHIJKLMNOP",
    "eyJhbGciOiJIUzI1" + ".eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
    "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEow\n-----END RSA PRIVATE KEY-----",
]


@given(
    st.sampled_from(SECRETS), st.text(max_size=20), st.sampled_from([" ", "\\n", "\x1b[32m", "="]), st.text(max_size=20)
)
def test_known_forms_are_redacted_wherever_they_stand(secret, before, gap, after):
    assert secret not in Redactor()(f"{before}{gap}{secret} {after}")


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Bearer s3cr3tvalue",
        "postgres://me:s3cr3tvalue@db/x",
        "export DB_PASSWORD=s3cr3tvalue",
        '{"api_key": "s3cr3tvalue"}',
        '"{\\"token\\": \\"s3cr3tvalue\\"}"',
        "my password is s3cr3tvalue",
        "redis://:s3cr3tvalue@db",
        "AZURE_OPENAI_KEY=s3cr3tvalue",
        "mysql --password s3cr3tvalue",
    ],
)
def test_values_after_a_telling_name_are_redacted(text):
    assert Redactor()(text) == text.replace("s3cr3tvalue", MASK)


@pytest.mark.parametrize(
    "text",
    [
        "token = next_token",
        "max_tokens=100000",
        "the bearer presents it",
        "task-force-number-one-two3",
        "token = sha256(x)",
    ],
)
def test_ordinary_text_is_not_redacted(text):
    assert Redactor()(text) == text


def test_the_log_has_the_whole_exchange_and_the_feedback_but_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "plainwordsonly")
    call = ("bash", {"command": f"curl -H 'x: {SECRETS[0]}'", "password": "hunter"})
    script = in_turn(
        said("", ("note", {"insight": "use plainwordsonly"}), reasoning="Hm."), said("", call), said("Done.")
    )
    with served_script(script, log=tmp_path / ".logs", workspace=tmp_path, key="the-servers-own") as server:
        first = server.ask("Use the-servers-own.", tools=[BASH])
        assert SECRETS[0] in first.choices[0].message.tool_calls[0].function.arguments
        last = server.ask(going_on("Use the-servers-own.", first, SECRETS[1]), tools=[BASH])
        feedback = {"conversation": last.localrl["conversation"], "score": 0.75, "kind": "web", "comment": SECRETS[2]}
        assert server.client.post("/feedback", body=feedback, cast_to=object)["id"] == last.id
        for body, status in (({"id": "chatcmpl-0", "score": 1}, 404), ({"id": last.id, "score": 5}, 400)):
            with pytest.raises(openai.APIStatusError, match=str(status)):
                server.client.post("/feedback", body=body, cast_to=object)
    stored = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert not [secret for secret in (*SECRETS, "the-servers-own", "plainwordsonly", "hunter") if secret in stored]
    assert [line["served"] for line in log_lines(tmp_path / ".logs")] == ["reply", "reply", "feedback"]
    (read,) = read_transcripts(str(tmp_path / ".logs"))
    assert [message["role"][0] for message in read.messages] == list("suatata")
    assert (read.messages[2]["reasoning_content"], read.messages[3]["content"]) == ("Hm.", "Noted.")
    assert (read.labels.kind, read.labels.turns[0].score, read.labels.turns[0].tier) == ("web", 0.75, 1)


@pytest.mark.parametrize(
    "harness", ["{}", "{window: 1}", "{mode: always_on}", "{window: 1, older: shorten, nudge_after: 2}"]
)
def test_a_logged_reply_is_learned_under_the_prompt_that_it_had(tmp_path, harness):
    script = in_turn(*map(said, ["commit find mug", "go desk", "go desk", "commit wash mug", "take mug"]))
    with served_script(script, f"harness={harness}", recipe="quickstart", log=tmp_path / "logs") as server:
        history = "House 1. Wash the mug."
        for _ in range(3):
            history = going_on(history, server.ask(history), "At the desk: mug.\nAnd dust.")
    localrl.gate_data(tmp_path / "logs", tmp_path / "gated")
    for source in (tmp_path / "logs", tmp_path / "gated/kept.jsonl"):
        (read,) = read_transcripts(str(source))
        assert [to_wire(prompt) for prompt, _ in from_transcript(read).exchanges] == [
            r["messages"] for r in server.requests
        ]


def test_what_the_client_wrote_as_the_assistant_is_not_learned(tmp_path):
    with served_script(in_turn(said("Mine.")), log=tmp_path) as server:
        server.ask([{"role": role, "content": "Text."} for role in ("user", "assistant", "user")])
    (read,) = read_transcripts(str(tmp_path))
    assert [reply["content"] for _, reply in from_transcript(read).exchanges] == ["Mine."]


@pytest.mark.slow
def test_a_refitted_router_sends_up_what_the_lower_tier_fails(tmp_path):
    asks = [f"{verb} item {name}" for verb in ("prove", "greet") for name in "abcdefghij"]
    with scripted(lambda request: said("big")) as (big, _):
        pool = f"serve.pool.big.target={big}"
        with served_script(lambda request: said("small"), pool, log=tmp_path / "logs") as server:
            for text in asks:
                reply = server.ask(text)
                assert reply.model == "localrl"
                server.client.post("/feedback", body={"id": reply.id, "score": int("greet" in text)}, cast_to=object)
        result = commands.localrl("data", "router", tmp_path / "logs", "--out", tmp_path / "router.json", "--json")
        loss = json.loads(result.stdout)["log_loss"]
        assert loss["fitted"] < loss["shipped"] / 3
        with served_script(lambda request: said("small"), pool, f"serve.router={tmp_path / 'router.json'}") as server:
            assert [server.ask(f"{verb} something new").model for verb in ("prove", "greet")] == ["big", "localrl"]


def test_the_fit_finds_the_tier_that_a_turn_needs():
    needs = {"easy": 1, "fair": 2, "hard": 4}
    described = {name: features(name, 0, 0) | words(name) for name in needs}
    outcomes = [RatedTurn(described[n], tier, tier >= need) for n, need in needs.items() for tier in (1, 2, 3, 4)] * 10
    fitted = Predictor.fit(outcomes)
    assert {name: tier_for(fitted.demand(described[name])) for name in needs} == needs


@pytest.mark.slow
def test_edits_outlast_a_restart_a_branch_and_a_failure_and_keep_their_layout(tmp_path):
    commit, track = (lambda goal: said("", ("commit", {"subgoal": goal}))), said("", ("track", {"query": "port"}))
    ls, home = said("", ("bash", {"command": "port"})), tmp_path / ".localrl"
    script = in_turn(commit("one"), ls, ls, commit("lost"), (500, b"down"), ls, commit("two"), ls, track, said("End."))
    with served_script(script, workspace=tmp_path) as server:
        history = going_on("Go.", server.ask("Go.", tools=[BASH]), "80")
        history = going_on(history, server.ask(history, tools=[BASH]), "80")
        progress = home / "latest/progress.md"
        edited = progress.read_text() + "  - [ ] two\n\n## Never\n\n- drop the table\n"
        progress.write_text(edited)
        with pytest.raises(openai.InternalServerError):
            server.ask(history, tools=[BASH])
        assert progress.read_text() == edited
        server.ask(history, tools=[BASH])
        history = going_on(history, server.ask(history, tools=[BASH]), "")
        assert progress.read_text().endswith("- [x] one\n  - [ ] two <!-- now -->\n\n## Never\n\n- drop the table\n")
    (home / "latest/belief.json").write_text('{"facts": {"bash port": "8080"}}')
    with served_script(script, workspace=tmp_path) as server:
        server.ask(history, tools=[BASH])
    assert server.requests[-1]["messages"][-1]["content"] == "bash port: 8080"


def test_feedback_reaches_a_whole_turn_whose_system_prompt_kept_changing(tmp_path):
    ls = said("", ("bash", {"command": "ls"}))
    with served_script(in_turn(ls, ls, said("Done.")), log=tmp_path) as server:
        history = [{"role": "user", "content": "Go."}]
        for time in range(3):
            reply = server.ask([{"role": "system", "content": f"It is {time}."}, *history], tools=[BASH])
            history = going_on(history, reply, "ok")
        server.client.post("/feedback", body={"id": reply.id, "score": 0}, cast_to=object)
    read = list(read_transcripts(str(tmp_path)))
    assert [(one.labels.turns[0].score, len(from_transcript(one).exchanges)) for one in read] == [(0, 1)] * 3
