"""Turns a target into the models that evaluation plays, and scores them. No model loads until it plays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from localrl import console
from localrl.chat.named_templates import read_template
from localrl.errors import InputError
from localrl.evaluation.grid import EvalModel
from localrl.evaluation.scores import evaluate
from localrl.files import digest, fingerprint
from localrl.harness.experience import Experience
from localrl.models.base_weights import hub_revision
from localrl.models.source import ADAPTER_WEIGHTS, adapter_settings, base_identity, is_merged, require_plain_lora
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.loading import is_overridden, resolve
from localrl.records import Episode
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.requests import Agent
from localrl.runtime.loading import Runtime, load_experience, load_gguf
from localrl.runtime.targets import Target, require_gguf, require_known_base, run_elsewhere, with_model

Opened = tuple[Runtime, EvalSettings, list[EvalModel]]


@contextmanager
def opened(
    target: Target, raw: dict[str, Any], overrides: Sequence[str], verifier: Path | None, is_own: bool
) -> Iterator[Opened]:
    """The target's models, ready to play the recipe `raw`. `is_own` says whether that is the target's own recipe."""
    raw, run = deepcopy(raw), target.run
    merged = target.runs_here and is_merged(target.model_name)
    trained = _point_at(target, raw, is_own, merged)
    recipe = resolve(raw, overrides)
    if (settings := recipe.eval) is None:
        raise InputError("eval=null leaves nothing to score.")
    if target.kind == "gguf":
        require_gguf(target.path)
        recipe = recipe.model_copy(update={"agent": recipe.agent.model_copy(update={"parallel": 1})})
    if target.runs_here and recipe.model.adapter:
        require_plain_lora(Path(recipe.model.adapter))
    if target.runs_here and not run:
        require_known_base(target.path, recipe.model.name, overrides)
    with Runtime(recipe, adapted=target.runs_here and not merged, verifier=verifier) as runtime:
        may_be_trained = merged or recipe.model.adapter or not target.runs_here
        if may_be_trained and not trained and recipe.harness.keeps_experience and not recipe.harness.experience_file:
            console.warn("There is no experience to recall. For a model that localrl trained, add --recipe RUN.")
        if target.runs_here:
            adapters = models_to_score(settings, recipe.model.adapter, trained).items()
            models = [local_model(runtime, "merged" if merged else name, path, settings) for name, path in adapters]
        else:
            models = [(_gguf if target.kind == "gguf" else _endpoint)(target, runtime, settings.temperature)]
        is_final = run and trained and recipe.harness.experience_file == str(run.experience(list(trained)[-1]))
        if run and is_final and not is_overridden(overrides, "harness.experience_file"):
            models = [replace(one, experience=load_experience(run, runtime.experience, one.name)) for one in models]
        yield runtime, settings, models


def models_to_score(settings: EvalSettings, start: str | None, trained: dict[str, Path]) -> dict[str, Path | None]:
    """The adapter of each model that `eval.models` names and that exists. The base has none."""
    existing: dict[str, Path | None] = {"base": None, **({"start": Path(start)} if start else {}), **trained}
    if not any(name in settings.models for name in existing):
        raise InputError(f"eval.models names none of the models that there are: {', '.join(existing)}.")
    return {name: existing[name] for name in existing if name in list[str](settings.models)}


def local_model(runtime: Runtime, name: str, adapter: Path | None, settings: EvalSettings) -> EvalModel:
    """The recipe's model with an adapter, or with none."""
    model, agent = runtime.recipe.model, runtime.recipe.agent

    @contextmanager
    def playing() -> Iterator[Agent]:
        from localrl.sampling.policy_sampler import PolicySampler

        with runtime.running(adapter) as policy:
            yield ModelAgent(PolicySampler(policy), runtime.chat, agent, model.max_length, settings.temperature)

    weights = digest(adapter / ADAPTER_WEIGHTS) if adapter else None
    template = [read_template(model.chat_template)] if model.chat_template else []
    identity = fingerprint(base_identity(model), hub_revision(model.name), model.precision, weights, *template)
    return EvalModel(name, identity, playing, runtime.evaluator, lambda: runtime.chat)


def score_model(
    runtime: Runtime, model: EvalModel, experience: Experience, settings: EvalSettings
) -> tuple[dict[str, Any], list[Episode]]:
    recipe, engine = runtime.recipe, runtime.evaluator(runtime.recipe.harness)
    with model.playing() as agent:
        score, episodes = evaluate(model.name, engine, agent, experience, settings, recipe.seed)
    return score | recipe.model_dump(include={"env": {"name", "max_steps"}}), episodes


def _point_at(target: Target, raw: dict[str, Any], is_own: bool, merged: bool) -> dict[str, Path]:
    """Sets `model` and `eval.models` in `raw` for the target. Returns its run's adapters, if it is scored as theirs."""
    run, path = target.run, target.path
    trained = {stage: run.adapter(stage) for stage in run.trained_stages()} if run else {}
    if not target.runs_here:
        raw["model"] = run_elsewhere(raw["model"])
        return {}
    if target.kind == "run":
        own = target.recipe() or raw
        raw["model"], raw["eval"]["models"] = own["model"], (own["eval"] or EvalSettings().model_dump())["models"]
        return trained
    if path in trained.values() and is_own:
        raw["eval"]["models"] = [path.parent.name]
        return trained
    if target.kind == "adapter":
        stored = adapter_settings(path)
        quantization = (raw["model"] if run and is_own else {}).get("quantization", stored["quantization"])
        raw["model"] = with_model(raw["model"], stored["name"], adapter=str(path), quantization=quantization)
    else:
        raw["model"] = with_model(raw["model"], target.model_name, adapter=None)
    raw["model"] |= {"quantization": "none"} if merged else {}
    raw["eval"]["models"] = ["start" if raw["model"]["adapter"] else "base"]
    return {}


def _gguf(target: Target, runtime: Runtime, temperature: float) -> EvalModel:
    path, agent, max_length = target.path, runtime.recipe.agent, runtime.recipe.model.max_length

    @contextmanager
    def playing() -> Iterator[Agent]:
        with load_gguf(path, max_length, agent, agent.actions == "tools") as (sampler, chat):
            yield ModelAgent(sampler, chat, agent, max_length, temperature)

    identity = fingerprint(str(path), path.stat().st_size, path.stat().st_mtime_ns)
    return EvalModel("gguf", identity, playing, runtime.evaluator)


def _endpoint(target: Target, runtime: Runtime, temperature: float) -> EvalModel:
    from localrl.rollout.agents.endpoint import scored_agent

    limits = runtime.recipe.agent, runtime.recipe.model.max_length, temperature
    agent = scored_agent(target.name, target.model, target.api_key_env, *limits)
    return EvalModel(
        "endpoint",
        fingerprint(target.name, agent.settings.model),
        lambda: nullcontext(agent),
        runtime.evaluator,
        lambda: agent.require_answer(target.name),
        may_change=True,
    )
