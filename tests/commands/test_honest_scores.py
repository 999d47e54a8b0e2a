"""A score belongs to the model, the experience and the tasks that it names."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import localrl
from localrl import InputError
from localrl.commands import serve as serving
from localrl.commands.run import eval_stage
from localrl.commands.run.eval_stage import EvalStage
from localrl.envs.household.env import Household
from localrl.envs.protocol import EnvFailure
from localrl.evaluation.intervals import paired_difference
from localrl.harness.experience import Experience
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.importing import imported_files
from localrl.recipe.loading import load_recipe
from localrl.runs.folder import RunFolder
from localrl.runtime.targets import named_recipe, resolve_target
from localrl.serve.client import ClientEnv
from tests.support import commands
from tests.support.servers import completion, mock_server

REWARD = """from helper import bonus


def fussy(episodes, state):
    state["step"] = state.get("step", 0) + 1
    return [bonus(state["step"]) for episode in episodes]
"""


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture
def project(apprentice, tmp_path):
    """A user's folder, with a model, tasks and a recipe that learns those same tasks."""
    shutil.copytree(apprentice, tmp_path / "project/model")
    rows = [{"question": f"Code {letter}", "answer": str(code)} for code, letter in enumerate("ABCDEFGHIJ")]
    (tmp_path / "project/codes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "model": {"name": "./model", "precision": "float32", "max_length": 128},
        "env": {"name": "prompts", "tasks": "codes.jsonl"},
        "agent": {"max_reply_tokens": 4},
        "sft": {"data": ["codes.jsonl"], "epochs": 1, "accumulation": 1, "batch_size": 1},
        "eval": {},
    }
    (tmp_path / "project/codes.yaml").write_text(json.dumps(recipe))
    return tmp_path / "project"


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=2, max_size=40))
def test_an_interval_has_width_and_stays_possible(pairs):
    mean, low, high = paired_difference(*zip(*pairs, strict=True))
    assert -1 <= low <= mean <= high <= 1 and high - low > 2 / (len(pairs) + 1)


@pytest.mark.parametrize(("tasks", "reach"), [(2, 0.776), (8, 0.312)])
def test_a_tie_on_a_few_tasks_says_little(tasks, reach):
    assert paired_difference([1] * tasks, [1] * tasks) == pytest.approx((0, -reach, reach), abs=1e-3)


@pytest.mark.slow
def test_held_out_tasks_are_kept_out_of_sft(project, capsys):
    summary = localrl.run(project / "codes.yaml", out=project / "run")
    assert "2 conversations of sft.data are left out" in capsys.readouterr().err
    assert (summary["eval"]["sft"]["episodes"], len((project / "run/metrics.jsonl").read_text().splitlines())) == (2, 8)
    with pytest.raises(InputError, match=r"Every conversation of sft\.data"):
        localrl.run(project / "codes.yaml", ["env.held_out=1"], project / "other")


@pytest.mark.slow
def test_a_project_can_be_moved_and_so_can_its_run_alone(project, tmp_path):
    scores = localrl.run(project / "codes.yaml", out=project / "runs/codes")["eval"]
    alone = shutil.copytree(project / "runs/codes", tmp_path / "other/runs/codes")
    (tmp_path / "other/codes.jsonl").write_text('{"question": "Another task", "answer": "1"}')
    assert localrl.evaluate(alone) == scores
    run = project.rename(tmp_path / "moved") / "runs/codes"
    assert localrl.evaluate(run) == scores
    assert localrl.run(run / "recipe.yaml")["eval"] == scores
    assert localrl.export_model(run, ["export={to: [merged], enforce_kl: false, play: 0}"])["builds"][0]["ok"]
    result = commands.localrl("chat", run, "--play")
    assert result.exit_code == 0, result.stderr


@pytest.mark.slow
def test_an_export_outlasts_the_adapter_that_it_was_made_from(run_copy):
    (run_copy / "grpo/adapter/export").mkdir()
    (run_copy / "grpo/adapter/export/mine.txt").write_text("Mine.")
    localrl.run(run_copy / "recipe.yaml", ["grpo.steps=5", "eval=null"])
    assert [path.read_text() for path in run_copy.rglob("mine.txt")] == ["Mine."]


@pytest.mark.slow
def test_a_base_whose_weights_have_changed_is_refused(project):
    assert localrl.run(project / "codes.yaml", out=project / "run")["base"]["digest"]
    weights = load_file(path := project / "model/model.safetensors")
    save_file(weights | {"model.norm.weight": 2 * weights["model.norm.weight"]}, path, {"format": "pt"})
    for command in (localrl.evaluate, localrl.export_model):
        with pytest.raises(InputError, match="other weights than the base"):
            command(project / "run")


@pytest.mark.slow
def test_each_stage_is_scored_and_exported_with_its_own_experience(run_copy):
    own = {stage: Experience.load(run_copy / stage / "experience.json").digest for stage in ("sft", "grpo")}
    assert own["sft"] != own["grpo"]
    stored = json.loads((run_copy / "summary.json").read_text())["eval"]
    for scores in (stored, localrl.evaluate(run_copy, ["eval.tasks=1"])):
        assert {stage: scores[stage]["harness"]["experience_digest"] for stage in own} == own
    assert localrl.evaluate(run_copy / "sft/adapter")["sft"] == stored["sft"]
    built = localrl.export_model(run_copy / "sft/adapter", ["export={to: [merged], enforce_kl: false, play: 0}"])
    assert Experience.load(run_copy / built["path"] / "harness/experience.json").digest == own["sft"]


def test_serve_and_run_ask_how_a_foreign_adapters_base_was_loaded(tiny_run, apprentice, tmp_path):
    adapter = shutil.copytree(tiny_run / "grpo/adapter", tmp_path / "adapter")
    (adapter / "training.json").unlink()
    with (
        pytest.raises(InputError, match="how its base was loaded"),
        serving.opened(resolve_target(str(adapter)), [], None),
    ):
        pass
    with serving.opened(resolve_target(str(adapter)), ["model.quantization=nf4"], None) as service:
        assert service.recipe.model.quantization == "nf4"
    raw = {"model": {"name": str(apprentice), "adapter": str(adapter)}, "env": {"name": "household"}, "eval": {}}
    (tmp_path / "scored.yaml").write_text(json.dumps(raw))
    with pytest.raises(InputError, match="how its base was loaded"):
        localrl.run(tmp_path / "scored.yaml", out=tmp_path / "run")


@pytest.mark.parametrize("edit", [("seed: 0", "seed: 0  # Lucky."), ("parallel: ", "parallel: 1")])
def test_an_edited_recipe_is_kept_when_its_run_resumes_with_other_settings(run_copy, edit):
    def claim(tasks):
        with RunFolder(run_copy).claimed(recipe.model_copy(update={"eval": EvalSettings(tasks=tasks)})):
            return [path.read_text() for path in run_copy.glob("recipe.*.yaml")]

    recipe = load_recipe(file := run_copy / "recipe.yaml")
    assert claim(2) == []
    file.write_text(edited := file.read_text().replace(*edit))
    assert claim(3) == claim(4) == [edited]


def test_a_model_with_no_recipe_needs_one_and_a_score_names_its_environment(apprentice, tiny_recipe):
    with pytest.raises(InputError, match="--recipe"):
        localrl.evaluate(apprentice)
    score = localrl.evaluate(apprentice, ["eval.tasks=1"], recipe=tiny_recipe)["base"]
    assert score["env"] == {"name": "household", "max_steps": 8}


def test_an_endpoint_is_played_again_as_its_model_may_be_another(tiny_recipe, tmp_path):
    reply = ["nonsense"]
    with mock_server(lambda path, body: completion(reply[0])) as address:

        def calls():
            found = localrl.evaluate(f"{address}/v1#model", ["eval.tasks=2"], recipe=tiny_recipe, out=tmp_path)
            return found["comparison"]["cells"][0]["harness_calls"]

        assert calls() == 0
        reply[0] = "recall kettle"
        assert calls() > 0


def test_an_outage_is_shown_beside_the_score_and_too_many_give_none(tiny_run, monkeypatch):
    tasks, start = Household(load_recipe(tiny_run / "recipe.yaml").env).tasks("seen"), Household.start
    arguments = ("eval", tiny_run / "grpo/adapter", "eval.tasks={seen: 10}")

    def fail(count):
        def failing(env, task):
            if task in tasks[:count]:
                raise EnvFailure("the line is down")
            return start(env, task)

        monkeypatch.setattr(Household, "start", failing)

    fail(1)
    assert "failed" in commands.localrl(*arguments).stdout
    fail(2)
    result = commands.localrl(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "2 of grpo's 10 seen episodes" in result.stderr and "the line is down" in result.stderr


def test_old_scores_stay_until_all_the_new_ones_exist(tiny_run, run_copy, monkeypatch):
    score, scored = eval_stage.score_model, []

    def interrupted(runtime, eval_model, *rest):
        scored.append(eval_model.name)
        if scored == ["base", "sft"]:
            raise KeyboardInterrupt
        return score(runtime, eval_model, *rest)

    monkeypatch.setattr(eval_stage, "score_model", interrupted)
    monkeypatch.setattr(EvalStage, "_mark_needless_calls", lambda *arguments: None)
    with pytest.raises(KeyboardInterrupt):
        localrl.run(run_copy / "recipe.yaml", ["eval.tasks=2"])
    old, kept = (json.loads((run / "summary.json").read_text())["eval"] for run in (tiny_run, run_copy))
    assert kept == old
    assert (run_copy / "episodes/eval-base.jsonl").read_text() == (tiny_run / "episodes/eval-base.jsonl").read_text()
    assert [one["episodes"] for one in localrl.run(run_copy / "recipe.yaml")["eval"].values()] == [2, 2, 2]
    assert scored == ["base", "sft", "sft", "grpo"]
    assert len((run_copy / "episodes/eval-base.jsonl").read_text().splitlines()) == 4


@pytest.mark.parametrize(("fault", "named"), [("1 / 0", "helper.py, line 2"), ("float('nan')", "fussy")])
def test_an_edited_import_is_noticed_unless_it_mends_what_stopped_the_run(tiny_recipe, tmp_path, fault, named):
    (tmp_path / "fussy.py").write_text(REWARD)
    (helper := tmp_path / "helper.py").write_text(f"def bonus(step):\n    return 1 if step < 2 else {fault}\n")
    overrides = ["sft=null", "eval=null", "grpo.steps=2", f"grpo.rewards={{fussy: {{file: {tmp_path}/fussy.py}}}}"]
    result = commands.in_new_process("run", tiny_recipe, *overrides, "--out", tmp_path / "run")
    assert (result.returncode, named in result.stderr) == (1, True)
    helper.write_text("def bonus(step):\n    return 1.0\n")
    result = commands.in_new_process("run", tmp_path / "run/recipe.yaml")
    assert result.returncode == 0, result.stderr
    helper.write_text("def bonus(step):\n    return 20.0\n")
    with pytest.raises(InputError, match=r"(?s)fussy\.file\.imports.*put the edited files back"):
        localrl.run(tmp_path / "run/recipe.yaml")


def test_imports_are_followed_through_packages_and_circles(tmp_path):
    files = {
        "env.py": "import json, shop.stock\ndef late():\n    from prices import table",
        "prices.py": "import env",
        "shop/__init__.py": "from . import till",
        "shop/till.py": "from .stock import *",
        "shop/stock.py": "not python (",
        "unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert imported_files(tmp_path / "env.py") == sorted(tmp_path / name for name in list(files)[1:-1])


def test_a_model_is_never_given_an_answer_form_that_it_was_not_trained_with(project):
    assert named_recipe(str(project / "codes.yaml"))["env"]["answer_form"] == ""
    assert load_recipe(project / "codes.yaml", ["sft=null", f"model.adapter={project}"]).env.answer_form == ""
    recipe = json.loads((project / "codes.yaml").read_text()) | {"sft": None}
    (project / "recipe.yaml").write_text(json.dumps(recipe))
    recipe = load_recipe(project / "recipe.yaml")
    assert "Answer:" in ClientEnv.like(recipe.env, recipe.agent).instructions
    (project / "run.json").write_text(json.dumps({"format": 1, "settings": {}}))  # Now it is an earlier run's.
    recipe = load_recipe(project / "recipe.yaml")
    assert ClientEnv.like(recipe.env, recipe.agent).instructions == ""
