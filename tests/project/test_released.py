"""Whatever a release stored opens whole, and its recipes still load.

If one of these fails, mend the code. The fixtures of a release that is out are never made again.
"""

import json
import shutil
import subprocess
from dataclasses import asdict
from importlib import metadata

import pytest
from safetensors.torch import load_file

import localrl
from localrl.data.transcripts import read_transcripts
from localrl.harness.experience import Experience
from localrl.recipe.loading import load_recipe
from localrl.rewards.combined import Rewards
from localrl.runs.logs import MetricsLog, read_episodes, read_metrics
from localrl.serve.workspace_files import read_belief
from scripts.release_folder import ROOT, digests, leaks, on_the_hub
from tests.support import commands
from tests.support.serving import obedient, served_script

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(params=sorted(FIXTURES.glob("release-*")), ids=lambda path: path.name)
def kept(request):
    return request.param


@pytest.fixture
def expected(kept):
    return json.loads((kept / "expected.json").read_text())


@pytest.fixture
def home(kept, tmp_path):
    """A copy to work in. Like a clone, it has other paths and times than the original."""
    copy = shutil.copytree(kept, tmp_path / "home", symlinks=True, copy_function=shutil.copyfile)
    (copy / "project/.localrl/gitignore").rename(copy / "project/.localrl/.gitignore")
    with on_the_hub(copy / "model", tmp_path / "cache"):
        yield copy


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def training(metrics):
    return [row for row in metrics if row["stage"] != "validation"]


def assert_holds(read, stored):
    """All that was stored has been read. There may be more."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format"}:
            assert_holds(read[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


def output_of(*arguments):
    result = commands.localrl(*arguments)
    assert result.exit_code == 0, result.stderr
    return result


def test_the_first_release_is_kept_and_none_is_from_the_future():
    releases = [tuple(map(int, path.name.removeprefix("release-").split("."))) for path in FIXTURES.glob("release-*")]
    assert min(releases) == (0, 1)
    assert max(releases) <= tuple(map(int, metadata.version("localrl").split(".")[:2]))


def test_the_fixtures_are_complete_and_name_no_machine(kept, expected):
    assert digests(kept) == expected["files"]
    assert leaks(kept) == []
    if (ROOT / ".git").exists():
        names = "\n".join(str((kept / name).relative_to(ROOT)) for name in expected["files"])
        command = ["git", "check-ignore", "--no-index", "--stdin"]
        ignored = subprocess.run(command, input=names, cwd=ROOT, capture_output=True, text=True)
        assert (ignored.returncode, ignored.stdout) == (1, "")


def test_its_recipes_load_with_their_rewards(home):
    paths = [*home.glob("recipes/*.yaml"), home / "copied/recipe.yaml", home / "recipe.yaml"]
    assert len(paths) > 10
    for recipe in map(load_recipe, paths):
        assert not recipe.grpo or list(Rewards(recipe.grpo).state) == list(recipe.grpo.rewards)


def test_every_episode_and_metric_is_read_whole(kept):
    episodes, metrics = list(kept.glob("*/episodes/*.jsonl")), list(kept.glob("*/metrics.jsonl"))
    assert episodes and metrics
    for path in episodes:
        assert_holds([asdict(episode) for episode in read_episodes(path)], lines(path))
    for path in metrics:
        assert_holds(read_metrics(path), lines(path))


def test_the_experience_store_is_read_whole_in_both_forms_and_recalled_from(kept):
    stored = json.loads((kept / "experience/experience.json").read_text())
    store, written = (Experience.load(kept / "experience" / name) for name in ("experience.json", "experience.md"))
    assert_holds([asdict(entry) for entry in store.entries], stored["entries"])
    assert store.generation == written.generation == stored["generation"] > 0
    assert set(written.entries) == set(store.entries)
    hint = next(entry for entry in store.entries if entry.kind == "hint")
    assert any(hint in entries for _, entries in store.recall(hint.subject, hint.scope, 10))


@pytest.mark.slow
def test_the_finished_run_is_not_done_again_and_can_be_scored_checked_and_exported(kept, home):
    run, stored = home / "finished", json.loads((kept / "finished/summary.json").read_text())
    (checked,) = json.loads(output_of("export", run, "--check-only", "--json").stdout)["builds"]
    assert checked["ok"]
    assert checked["kl_base"] == stored["export"]["builds"][0]["kl_base"]  # So the stored log-probs were used.

    summary = localrl.run(run / "recipe.yaml")
    assert_holds(summary, {key: stored[key] for key in ("eval", "distill", "grpo")})
    assert summary["seconds"] | {"export": 0} == stored["seconds"] | {"export": 0}
    for folder in ("sft", "distill", "grpo", "episodes"):
        assert digests(run / folder) == digests(kept / "finished" / folder)

    scores = json.loads(output_of("eval", run, "--json").stdout)
    for name, score in stored["eval"].items():
        assert (scores[name]["episodes"], scores[name].keys() >= score.keys()) == (score["episodes"], True)
    assert json.loads(output_of("export", run, "--out", home / "again", "--json").stdout)["builds"][0]["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "distill", "grpo"])
def test_an_unfinished_run_goes_on_from_its_checkpoint(kept, home, monkeypatch, capsys, stage):
    """Another CPU rounds in another way, so the end is held against the checkpoint and not against the finished run."""
    name, append, done = f"stopped-in-{stage}", MetricsLog.append, []

    def recording(log, step, values):
        append(log, step, values)
        done.append(log.rows[-1])

    monkeypatch.setattr(MetricsLog, "append", recording)
    summary = localrl.run(home / name / "recipe.yaml")
    assert "damaged" not in capsys.readouterr().err
    assert (list(summary["eval"]), summary["export"]["builds"][0]["ok"]) == (["base", "grpo"], True)
    rows = read_metrics(home / name / "metrics.jsonl")
    assert rows == lines(kept / name / "metrics.jsonl")[:-1] + done
    assert [row["step"] for row in rows if row["stage"] == "validation"] == [0, 3]
    done = training(done)
    assert (done[0]["stage"], done[0]["step"]) == (stage, 3)

    older, before = (load_file(path) for path in sorted(kept.glob(f"{name}/{stage}/checkpoints/*/*.safetensors")))
    after = load_file(home / name / stage / "adapter/adapter_model.safetensors")
    moved, moved_before = (max((one[key] - before[key]).abs().max() for key in before) for one in (after, older))
    assert 0 < moved < 1.1 * done[0]["learning_rate"] < moved_before  # Adam moves a weight by about its rate at most.
    if stage == "grpo":
        assert done[0]["reward_state"] == {"varied": {"calls": 3}}


@pytest.mark.slow
@pytest.mark.parametrize("kept", [FIXTURES / "release-0.1"])
def test_a_run_from_before_hindsight_can_go_on_as_plain_grpo(kept, home):
    run = home / "stopped-in-grpo"
    localrl.run(run / "recipe.yaml", ["grpo.hindsight=false", "grpo.imitation=0", "eval=null", "export=null"])
    assert training(read_metrics(run / "metrics.jsonl"))[-1]["imitated_tokens"] == 0


@pytest.mark.slow
def test_the_finished_run_can_be_given_more_steps(kept, home):
    run, before = home / "finished", training(lines(kept / "finished/metrics.jsonl"))
    summary = localrl.run(run / "recipe.yaml", ["grpo.steps=4"])
    *old, new = training(read_metrics(run / "metrics.jsonl"))
    assert (old, new["step"], new["reward_state"]) == (before, 4, {"varied": {"calls": 4}})
    assert (list(summary["eval"]), summary["export"]["builds"][0]["ok"]) == (["base", "grpo"], True)
    first, last = (load_file(root / "finished/grpo/adapter/adapter_model.safetensors") for root in (kept, home))
    assert 0 < max((last[key] - first[key]).abs().max() for key in first) < 1.1 * new["learning_rate"]


def test_the_serving_log_is_read_whole_with_its_feedback(home, expected):
    report = json.loads(output_of("data", "check", home / "log", "--json").stdout)
    assert (report["conversations"], report["rejected"]) == (1, [])
    (transcript,) = read_transcripts(str(home / "log"))
    logged = [message for line in lines(*(home / "log").iterdir()) for message in line.get("messages", ())]
    assert [one["role"] for one in transcript.messages] == [one["role"] for one in logged]
    said = [one["content"] for one in transcript.messages if one["role"] in ("user", "assistant") and one["content"]]
    assert said == expected["conversation"]
    assert [turn.score for turn in transcript.labels.turns] == [None, None, 1]
    assert localrl.gate_data(home / "log", home / "gated")["rows"] == 1


def test_a_stored_goal_is_a_persons_only_where_the_format_could_not_tell(kept, expected):
    belief, is_a_persons = read_belief(kept / "project/.localrl/conversations/work/belief.json")
    assert (belief.goal, is_a_persons) == (expected["conversation"][-2], kept.name == "release-0.1")


def test_the_served_workspace_and_log_are_taken_up_by_a_new_server(home):
    (log,) = (home / "log").iterdir()
    before = lines(log)
    with served_script(obedient, workspace=home / "project", log=home / "log") as server:
        committed = server.ask("commit test it", conversation="work").choices[0].message.content
        assert committed == "Done: read the code; mend the parser. Now: test it."
        recalled = server.ask("recall tests", conversation="other").choices[0].message.content
        assert recalled == "The tests need make check"
        server.client.post("/feedback", cast_to=object, body={"id": before[0]["id"], "score": 0})
    *unchanged, feedback = lines(log)
    assert (unchanged, feedback["id"]) == (before, before[0]["id"])
