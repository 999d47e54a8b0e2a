import errno
from unittest.mock import Mock

import pytest

import localrl
from localrl.files import remove
from localrl.models.source import adapter_settings
from localrl.runs.checkpoints import DIGESTS, Checkpoints
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_episodes, read_metrics
from localrl.train.grpo.trainer import GrpoTrainer
from tests.support.damage import DAMAGES, flip
from tests.support.grpo_runs import from_sft, weights
from tests.support.validation import script_validation


def saved(folder, steps):
    checkpoints = Checkpoints(folder)
    for step in steps:
        with checkpoints.saving(step) as partial:
            (partial / "inner").mkdir(parents=True)
            for name in ("weights", "inner/state"):
                (partial / name).write_text(f"{name} at step {step}")
    return checkpoints


@pytest.mark.parametrize("harm", DAMAGES)
@pytest.mark.parametrize("name", ["weights", "inner/state", DIGESTS])
def test_any_harm_to_any_file_is_noticed(tmp_path, capsys, name, harm):
    checkpoints = saved(tmp_path, [1, 2])
    (checkpoints.path(2) / "Thumbs.db").write_text("A file that was added is no harm.")
    assert checkpoints.resume() == (2, checkpoints.path(2))
    harm(checkpoints.path(2) / name)
    assert checkpoints.resume() == (1, checkpoints.path(1))
    assert checkpoints.steps() == [1]
    assert capsys.readouterr().err.count("step-000002 is damaged") == 1


def test_a_drive_that_fails_to_read_costs_no_checkpoint(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, [1, 2])
    monkeypatch.setattr("localrl.runs.checkpoints.digest", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    with pytest.raises(OSError, match="Input/output"):
        checkpoints.resume()
    assert checkpoints.steps() == [1, 2]


def test_a_checkpoint_of_a_newer_localrl_is_refused_and_not_deleted(tmp_path):
    checkpoints = saved(tmp_path, [1])
    (checkpoints.path(1) / DIGESTS).write_text('{"format": 2}')
    with pytest.raises(localrl.InputError, match="newer localrl"):
        checkpoints.resume()
    assert checkpoints.steps() == [1]


def test_the_newest_two_and_the_best_are_kept(tmp_path):
    checkpoints = saved(tmp_path, range(1, 6))
    (tmp_path / "step-000002 (copy)").mkdir()
    checkpoints.prune(best=2)
    assert checkpoints.steps() == [2, 4, 5]


def test_what_a_kill_left_half_deleted_goes_with_the_next_removal(tmp_path):
    (tmp_path / ".removed-checkpoints/step-000001").mkdir(parents=True)
    remove(tmp_path / "checkpoints")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def grpo(tiny_recipe, tiny_run, tmp_path, monkeypatch):
    """Runs GRPO alone, and interrupts it before a step, or with 5 before it chooses what to keep."""

    def run(*overrides, stop_at=None, out=tmp_path / "run"):
        def interrupt(*_):
            raise KeyboardInterrupt

        overrides, step = [*from_sft(tiny_run), "eval=null", "grpo.schedule=constant", *overrides], GrpoTrainer.step
        if stop_at is None:
            return localrl.run(tiny_recipe, overrides, out)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                GrpoTrainer, "step", lambda self, number: step(self, number) if number < stop_at else interrupt()
            )
            patch.setattr(GrpoTrainer, "_finish", interrupt)
            localrl.run(tiny_recipe, overrides, out)
        return RunFolder(out).checkpoints("grpo")

    return run


def validating(monkeypatch, *successes):
    script_validation(monkeypatch, *successes)
    return "env.validation_tasks=2", "grpo.validate_every=1"


@pytest.mark.slow
def test_a_fallback_takes_the_metrics_episodes_and_experience_back_with_it(grpo, tmp_path):
    """With no time left, the steps are not done again, so whatever is left of them would stay."""
    flip(grpo(stop_at=4).path(3) / "experience.json")
    assert grpo("grpo.max_hours=1e-9")["grpo"] == {"steps": 2, "kept_step": 2}
    grpo("grpo.steps=2", out=tmp_path / "two")
    run, two = tmp_path / "run", tmp_path / "two"
    assert [row["step"] for row in read_metrics(run / "metrics.jsonl")] == [1, 2]
    assert sorted(path.name for path in (run / "episodes").iterdir()) == ["grpo-000001.jsonl", "grpo-000002.jsonl"]
    assert (run / "grpo/experience.json").read_text() == (two / "grpo/experience.json").read_text()
    assert weights(run) == weights(two)


@pytest.mark.slow
def test_the_best_step_outlasts_a_better_one_that_is_then_damaged(grpo, monkeypatch):
    overrides = validating(monkeypatch, 0.1, 0.8, 0.2, 0.3, 0.9, 0.4)
    checkpoints = grpo(*overrides, stop_at=5)
    assert checkpoints.steps() == [1, 3, 4]
    flip(checkpoints.path(4) / "optimizer.pt")
    assert grpo(*overrides)["grpo"] == {"steps": 4, "kept_step": 1}


@pytest.mark.slow
def test_a_damaged_best_step_gives_way_to_the_best_that_is_whole(grpo, monkeypatch, capsys):
    overrides = validating(monkeypatch, 0.1, 0.9, 0.8, 0.5, 0.2)
    flip(grpo(*overrides, stop_at=5).path(1) / "adapter_model.safetensors")
    assert grpo(*overrides)["grpo"] == {"steps": 4, "kept_step": 3}
    output = capsys.readouterr().err
    assert "step-000001 validated best, but is damaged" in output
    assert "Keeping step 3" in output


def test_an_sft_checkpoint_says_how_its_base_was_loaded(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoints, "clear", lambda self: None)
    localrl.run(tiny_recipe, ["sft.demonstrations=8", "sft.max_steps=2", "grpo=null", "eval=null"], tmp_path)
    assert adapter_settings(tmp_path / "sft/checkpoints/step-000002")["quantization"] == "nf4"


@pytest.mark.slow
def test_a_finished_run_given_more_steps_keeps_its_own_and_ends_as_a_longer_one(grpo, tmp_path):
    run, whole = tmp_path / "run", tmp_path / "whole"
    grpo("grpo.steps=2")
    metrics, first = (run / "metrics.jsonl").read_text(), (run / "episodes/grpo-000002.jsonl").stat().st_mtime_ns
    assert RunFolder(run).checkpoints("grpo").steps() == [2]
    assert grpo("grpo.steps=4")["grpo"] == {"steps": 4, "kept_step": 4}
    assert (run / "metrics.jsonl").read_text().startswith(metrics)
    assert (run / "episodes/grpo-000002.jsonl").stat().st_mtime_ns == first
    tasks = [{one.task.id for one in read_episodes(path)} for path in sorted((run / "episodes").iterdir())]
    assert len(set().union(*tasks)) == sum(map(len, tasks)) == 16
    grpo("grpo.steps=4", out=whole)
    assert weights(run) == weights(whole)


@pytest.mark.slow
def test_more_steps_go_on_from_the_adapter_if_the_last_checkpoint_is_damaged(grpo, tmp_path):
    run = tmp_path / "run"
    grpo("grpo.steps=2")
    before = weights(run)
    flip(RunFolder(run).checkpoints("grpo").path(2) / "optimizer.pt")
    checkpoints = grpo("grpo.steps=4", stop_at=3)
    assert (checkpoints.path(2) / "adapter_model.safetensors").read_bytes() == before
    assert grpo("grpo.steps=4")["grpo"]["steps"] == 4
    assert [row["step"] for row in read_metrics(run / "metrics.jsonl")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_asking_for_more_steps_can_be_taken_back(grpo, tmp_path):
    grpo("grpo.steps=2")
    before = weights(tmp_path / "run")
    grpo("grpo.steps=2000", stop_at=3)
    assert grpo("grpo.steps=2")["grpo"] == {"steps": 2, "kept_step": 2}
    assert weights(tmp_path / "run") == before


@pytest.mark.slow
def test_more_steps_are_refused_if_it_was_time_that_ran_out(grpo, tmp_path):
    assert grpo("grpo.max_hours=1e-9")["grpo"]["steps"] == 1
    with pytest.raises(localrl.InputError, match="max_hours ended this run at step 1"):
        grpo("grpo.max_hours=1e-9", "grpo.steps=9")
    assert (tmp_path / "run/grpo/adapter").is_dir()
