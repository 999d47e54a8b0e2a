import json
import shutil

import pytest
from filelock import FileLock

from localrl.files import staged
from localrl.runs.folder import RunFolder
from localrl.runs.logs import MetricsLog, read_metrics
from tests.support.commands import in_new_process, localrl
from tests.support.sabotage import CTRL_C, DISK_FULL, KILL, SABOTAGE


def results(folder):
    files = [*folder.glob("*/adapter/*.safetensors"), *folder.glob("*/experience.json"), *folder.glob("episodes/*")]
    metrics = [{key: row[key] for key in row if key != "seconds"} for row in read_metrics(folder / "metrics.jsonl")]
    scores = json.loads((folder / "summary.json").read_text())["eval"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}, metrics, scores


def test_a_run_broken_in_every_stage_ends_bit_for_bit_as_an_unbroken_one(tiny_recipe, tiny_run, tmp_path):
    """Each fault strikes while a file or a checkpoint is written but not yet in place."""
    faults = [
        (".partial-demonstrations-000002", KILL, -9, ""),
        (".unfinished/checkpoint-4", KILL, -9, ""),
        (".unfinished/checkpoint-10", KILL, -9, ""),
        (".partial-step-000002", DISK_FULL, 1, "the disk is full"),
        (".partial-step-000003", CTRL_C, 1, "resumes"),
        (".partial-step-000004", KILL, -9, ""),
        (".partial-eval-sft", KILL, -9, ""),
    ]
    for where, how, status, message in faults:
        result = in_new_process("run", tiny_recipe, "--out", tmp_path, prelude=SABOTAGE.format(where=where, how=how))
        assert result.returncode == status, result.stderr
        assert message in result.stderr
        assert "Traceback" not in result.stderr
        if "step-" in where:
            assert RunFolder(tmp_path).checkpoints("grpo").steps() == list(range(1, int(where[-1])))[-2:]
    assert localrl("run", tmp_path / "recipe.yaml").exit_code == 0
    assert results(tmp_path) == results(tiny_run)


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def test_a_changed_recipe_is_refused_and_harms_nothing(tiny_recipe, tiny_run, run_copy):
    result = localrl("run", tiny_recipe, "grpo.steps=3", "--out", run_copy)
    assert result.exit_code == 2
    assert "grpo.steps: 4 -> 3" in result.stderr
    assert "reuse this one's SFT" in result.stderr
    assert (run_copy / "recipe.yaml").read_text() == (tiny_run / "recipe.yaml").read_text()
    assert results(run_copy) == results(tiny_run)


def test_a_run_from_before_a_setting_existed_had_its_default(tiny_recipe, run_copy):
    stored = json.loads((run_copy / "run.json").read_text())
    del stored["settings"]["model.optimizer"]
    (run_copy / "run.json").write_text(json.dumps(stored))
    assert localrl("run", tiny_recipe, "model.optimizer=adamw_8bit", "--out", run_copy).exit_code == 2
    assert localrl("run", tiny_recipe, "--out", run_copy).exit_code == 0


def test_an_edited_file_is_a_changed_recipe_but_a_moved_one_is_not(tiny_recipe, tmp_path):
    def run(name):
        overrides = ["sft=null", "eval=null", "grpo.steps=1", f"grpo.rewards={{mine: {{file: {tmp_path / name}}}}}"]
        return localrl("run", tiny_recipe, *overrides, "--out", tmp_path / "run")

    for name in ("a.py", "moved.py"):
        (tmp_path / name).write_text("def mine(episodes): return [0] * len(episodes)")
        assert run(name).exit_code == 0
    (tmp_path / "moved.py").write_text("def mine(episodes): return [1] * len(episodes)")
    assert "grpo.rewards.mine.file" in run("moved.py").stderr


def test_new_eval_settings_are_announced_and_redo_only_the_evaluation(tiny_recipe, tiny_run, run_copy):
    result = localrl("run", tiny_recipe, "eval.tasks=3", "--out", run_copy)
    assert "with new values for eval.tasks.seen" in result.stderr
    _, metrics, scores = results(run_copy)
    assert [score["episodes"] for score in scores.values()] == [3, 3, 3]
    assert metrics == results(tiny_run)[1]


def test_grpo_can_be_added_or_mended_until_it_has_a_checkpoint(tiny_recipe, tiny_run, tmp_path):
    def run(*overrides):
        return localrl("run", tiny_recipe, *overrides, "--out", tmp_path / "run")

    (tmp_path / "typo.py").write_text("def typo(episodes): return [episode.wonn for episode in episodes]")
    assert run("grpo=null").exit_code == 0
    assert run("grpo=null", "sft.learning_rate=0.1").exit_code == 2
    assert "wonn" in run(f"grpo.rewards.typo.file={tmp_path / 'typo.py'}").stderr
    assert "with new values for grpo.rewards.typo" in run().stderr
    assert results(tmp_path / "run") == results(tiny_run)


def test_one_run_at_a_time_holds_a_folder(tiny_recipe, run_copy):
    with FileLock(run_copy / ".lock"):
        result = localrl("run", tiny_recipe, "--out", run_copy)
    assert result.exit_code == 2
    assert "Another run" in result.stderr


def test_a_folder_of_other_files_is_left_alone(tiny_recipe, tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    assert localrl("run", tiny_recipe, "--out", tmp_path).exit_code == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"recipe.yaml": "mine"}


def test_a_torn_metrics_line_is_dropped(tmp_path):
    path = tmp_path / "metrics.jsonl"
    MetricsLog(path, "grpo", 0).append(1, {})
    path.write_text(path.read_text() + '{"format": 1, "sta')
    MetricsLog(path, "grpo", 1).append(2, {})
    assert [row["step"] for row in read_metrics(path)] == [1, 2]


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), staged(tmp_path / "file") as partial:
        partial.write_text("new")
        raise OSError("full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
