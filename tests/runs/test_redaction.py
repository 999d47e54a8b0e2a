"""One redaction for all that may leave the machine."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl import write_report
from localrl.harness.markdown import escaped
from localrl.runs.redaction import MASK, Redactor
from localrl.serve import project
from tests.support.serving import in_turn, said, served_script

KEY = "sk-" + "proj-a1B2c3D4e5F6g7H8i9J0"
PRIVATE = f"Ask ada.l+x@mail.example.org about /home/ada/plan.txt, with {KEY}."
MASKED = f"Ask email1@redacted.invalid about ~/plan.txt, with {MASK}."
PERSONS = ["ada@example.org", "josé.ada@müller.example", "/home/ada", "/Users/ada.l/x", "C:\\Users\\ada l\\x"]
PERSONS += ["/mnt/c/Users/ada", "file:///home/ada/x", json.dumps("C:\\Users\\ada\\x")]


@given(
    st.sampled_from(PERSONS),
    st.sampled_from(["", "a ", "x\\n", "\x1b[32m", "=", "<", "雪" * 70 + "。"]),
    st.text("., >\n"),
)
def test_email_addresses_and_home_folders_are_masked_wherever_they_stand(private, before, after):
    redact = Redactor()
    masked = redact(before + private + after)
    assert "ada" not in masked and masked.endswith(after) and redact(masked) == masked


def test_addresses_stay_told_apart_at_any_depth_and_this_users_home_is_known(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/ada")
    one, two = "email1@redacted.invalid", "email2@redacted.invalid"
    value = {"a@b.co": ("bo@b.co", ["A@b.co", 7]), 3: "/srv/ada/x /srv/adam"}
    assert Redactor()(value) == {one: (two, [one, 7]), 3: "~/x /srv/adam"}
    assert Redactor().keys_only(PRIVATE) == PRIVATE.replace(KEY, MASK)


@pytest.mark.parametrize(
    "text",
    [
        "git@host.example:a/b",
        "pkg@1.2.3",
        "icon@2x.png",
        "+@pytest.fixture",
        "x\\n@app.route",
        "https://a.example/home/b",
    ],
)
def test_what_only_looks_personal_stays(text):
    assert Redactor()(text) == text


@pytest.mark.parametrize(
    "secret",
    ["sk-" + "a1_-b2__hidden0123456789", "password=a1*hidden", "-----BEGIN " + "PRIVATE KEY-----\nhidden"],
)
def test_a_key_is_known_in_escaped_markdown_which_still_shows_no_image(secret):
    masked = Redactor()(escaped(f"![t](u)\n{secret}"))
    assert "hidden" not in masked and "![t](" not in masked
    assert Redactor()(escaped("- a *b*")) == escaped("- a *b*")


@pytest.mark.parametrize("name", ["PGPASSWORD", "TEACHER_APIKEY", "TUNNEL_AUTHTOKEN", "MONKEY", "TOKENIZERS_CACHE"])
def test_the_value_of_a_variable_that_is_named_like_a_secret_is_masked(monkeypatch, name):
    monkeypatch.setenv(name, "correct horse")
    assert (Redactor()("correct horse") == MASK) == (name not in ("MONKEY", "TOKENIZERS_CACHE"))


def test_the_report_masks_an_email_address_in_an_episode(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    for path in (run / "episodes").glob("*.jsonl"):
        rows = [json.loads(line) | {"opening": PRIVATE} for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    page = write_report(run).path.read_text()
    assert "Ask email1@redacted.invalid about" in page
    assert not [text for text in ("mail.example.org", "/home/ada", KEY) if text in page]


def test_the_log_and_track_are_masked_alike_and_a_note_keeps_its_address(tmp_path):
    (tmp_path / "plan.md").write_text(PRIVATE)
    calls = [("track", {"query": "plan.md"}), ("note", {"insight": PRIVATE}), ("recall", {"query": "plan"})]
    with served_script(in_turn(said("", *calls), said("Done.")), workspace=tmp_path, log=tmp_path / ".logs") as server:
        server.ask("Go.")
    tracked, _, recalled = (m["content"] for m in server.requests[-1]["messages"] if m["role"] == "tool")
    assert tracked.endswith(MASKED) and recalled == PRIVATE.replace(KEY, MASK)
    logged = next((tmp_path / ".logs").iterdir()).read_text()
    assert logged.count(MASKED) == 3 and "ada" not in logged


@pytest.mark.parametrize("in_git", [False, True])
def test_track_withholds_files_of_keys_and_ignored_ones(tmp_path, in_git):
    withheld = ["prod.env", "deploy.pem", "id_rsa", "aws-credentials.json", "secrets/db", "local.cfg", "src/out/x.txt"]
    withheld += ["openai_api_key.txt"]
    shown = ["src/secrets.py", "environment.yaml", "keep.cfg", "inner/a.txt"]
    for name in (*withheld, *shown):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("what it holds")
    (tmp_path / ".gitignore").write_text("*.cfg\n!keep.cfg\n")
    (tmp_path / "src/.gitignore").write_text("/out/\n")
    subprocess.run(["git", "init", "-q", "inner"], cwd=tmp_path, check=True)
    if in_git:
        for command in ("init -q", "add prod.env"):
            subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    before = sorted(tmp_path.iterdir())
    told = {name: project.describe(tmp_path, name, Redactor()) for name in ("", *withheld, *shown)}
    assert [name for name, text in told.items() if "what it holds" in text] == shown
    assert not [name for name in withheld if Path(name).parts[0] in told[""] and not name.startswith("src")]
    assert sorted(tmp_path.iterdir()) == before


def test_track_shows_no_file_where_git_cannot_say_what_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("what it holds")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "what it holds" not in project.describe(tmp_path, "a.txt", Redactor())


def test_track_does_not_cut_a_key_in_half(tmp_path):
    (tmp_path / "a.txt").write_text("word " * 397 + KEY + " word" * 9)
    told = project.describe(tmp_path, "a.txt", Redactor())
    assert MASK in told and "sk-" not in told and told.endswith("[it goes on]")
