"""What `localrl eval` can be pointed at: a run, an adapter, a model, a GGUF file or an endpoint."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.evaluation.grid import EvalModel
from localrl.files import fingerprint
from localrl.models.source import (
    adapter_settings,
    is_adapter,
    is_merged,
    open_text_config,
    require_plain_lora,
    trained_with,
)
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.loading import resolve
from localrl.recipe.schema import Recipe
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.requests import Agent
from localrl.runtime.targets import best_of, recipe_around, run_around
from localrl.runtime.workbench import Workbench

Opened = tuple[Workbench, list[EvalModel]]


@dataclass(frozen=True)
class Target:
    name: str
    model: str | None = None
    api_key_env: str | None = None
    """These two are an endpoint's."""

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser().resolve()

    @property
    def is_endpoint(self) -> bool:
        return "://" in self.name

    @property
    def runs_here(self) -> bool:
        """In transformers, and not at an endpoint or in llama.cpp."""
        return not (self.is_endpoint or self.path.is_file() or self.path.suffix == ".gguf")

    def with_model(self) -> "Target":
        """An address may name its model after a `#`."""
        address, _, model = self.name.partition("#")
        return replace(self, name=address, model=self.model or model or None) if self.is_endpoint else self

    def resolved(self) -> "Target":
        """The folder of `localrl improve` stands for its best run."""
        if not self.is_endpoint and (self.model or self.api_key_env):
            raise InputError(f"--model and --api-key-env are for an endpoint, and {self.name} is not an address.")
        best = self.path if self.is_endpoint else best_of(self.path)
        return self.with_model() if best == self.path else Target(str(best))


@contextmanager
def opened(
    target: Target, raw: dict[str, Any], overrides: Sequence[str], verifier: Path | None, is_own: bool
) -> Iterator[Opened]:
    """Its models, ready to play the recipe `raw`, which `is_own` or another's. None is loaded yet."""
    raw, path = deepcopy(raw), target.path
    if target.runs_here:
        with _local(target, raw, overrides, verifier, is_own) as result:
            yield result
        return
    raw["model"] = run_elsewhere(raw["model"])
    recipe = resolve(raw, overrides)
    if not target.is_endpoint:
        require_gguf(path)
        recipe = recipe.model_copy(update={"agent": recipe.agent.model_copy(update={"parallel": 1})})
    with closing(Workbench(recipe, adapted=False, verifier=verifier)) as bench:
        _mention_missing_experience(recipe)
        yield bench, [_endpoint(target, bench) if target.is_endpoint else _gguf(path, bench)]


@contextmanager
def _local(
    target: Target, raw: dict[str, Any], overrides: Sequence[str], verifier: Path | None, is_own: bool
) -> Iterator[Opened]:
    path, run = target.path, run_around(target.path)
    trained = {stage: run.adapter(stage) for stage in run.trained_stages()} if run else {}
    merged = is_merged(str(path) if path.exists() else target.name)
    if run and path == run.path:
        own = recipe_around(path) or raw
        raw["model"], raw["eval"]["models"] = own["model"], (own["eval"] or EvalSettings().model_dump())["models"]
    elif path in trained.values() and is_own:
        raw["eval"]["models"] = [path.parent.name]
    else:
        raw["model"] |= _model_settings(target, raw["model"] if run and is_own else {})
        raw["model"] |= {"quantization": "none"} if merged else {}
        raw["eval"]["models"], trained = ["start" if raw["model"]["adapter"] else "base"], {}
    recipe = resolve(raw, overrides)
    if recipe.model.adapter:
        require_plain_lora(Path(recipe.model.adapter))
    if not run:
        require_known_base(path, recipe.model.name, overrides)
    with closing(Workbench(recipe, adapted=not merged, verifier=verifier)) as bench:
        if not trained and (merged or recipe.model.adapter):
            _mention_missing_experience(recipe)
        models = bench.models_to_score(trained).items()
        eval_models = [bench.eval_model("merged" if merged else name, adapter) for name, adapter in models]
        is_final = run and trained and recipe.harness.experience_file == str(run.experience(list(trained)[-1]))
        if run and is_final and not any(one.strip().startswith("harness.experience_file") for one in overrides):
            eval_models = [replace(one, experience=bench.experience_in(run, one.name)) for one in eval_models]
        yield bench, eval_models


def _mention_missing_experience(recipe: Recipe) -> None:
    if recipe.harness.keeps_experience and not recipe.harness.experience_file:
        console.warn("There is no experience to recall. For a model that localrl trained, add --recipe RUN.")


def _model_settings(target: Target, of_run: dict[str, Any]) -> dict[str, Any]:
    if is_adapter(target.path):
        stored = adapter_settings(target.path)
        quantization = of_run.get("quantization", stored["quantization"])
        return {"name": stored["name"], "adapter": str(target.path), "quantization": quantization}
    return {"name": target.name, "adapter": None}


def require_known_base(path: Path, base: str, overrides: Sequence[str]) -> None:
    """If `path` is an adapter, it or the overrides must say how its base was loaded."""
    is_told = any(one.strip().startswith("model.quantization") for one in overrides)
    if is_adapter(path) and not is_told and "quantization" not in trained_with(path):
        require_quantized_base(path, base)


def require_quantized_base(adapter: Path, base: str) -> None:
    """Only one that is stored quantized can have been loaded in no other way. A guess would also fool the check."""
    open_text_config(base)
    from localrl.models.streamed import text_config

    if not getattr(text_config(base), "quantization_config", None):
        raise InputError(
            f"{adapter} does not say how its base was loaded in training. Add model.quantization=nf4 if that was in "
            "4 bits (QLoRA), or else model.quantization=none."
        )


def run_elsewhere(model: dict[str, Any]) -> dict[str, Any]:
    """What is left of a `model` section where an endpoint or llama.cpp runs the model."""
    return {key: value for key, value in model.items() if key == "max_length"} | {"name": "served"}


def require_gguf(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. Name one, or a run, an adapter, a model or an endpoint.")


def _gguf(path: Path, bench: Workbench) -> EvalModel:
    recipe = bench.recipe

    @contextmanager
    def playing() -> Iterator[Agent]:
        from localrl.models.gguf import GgufModel
        from localrl.sampling.llama_cpp import LlamaCppSampler

        assert recipe.eval
        with closing(GgufModel(path, recipe.model.max_length)) as model:
            tools = recipe.agent.actions == "tools"
            chat = ChatFormat(model.tokenizer, recipe.agent.thinking, tools, model.tokenizer.stop_ids)
            yield ModelAgent(
                LlamaCppSampler(model), chat, recipe.agent, recipe.model.max_length, recipe.eval.temperature
            )

    return EvalModel(
        "gguf", fingerprint(str(path), path.stat().st_size, path.stat().st_mtime_ns), playing, bench.evaluator
    )


def _endpoint(target: Target, bench: Workbench) -> EvalModel:
    from localrl.rollout.agents.endpoint import scored_agent

    recipe = bench.recipe
    limits = recipe.agent, recipe.model.max_length, recipe.eval.temperature if recipe.eval else 0.0
    agent = scored_agent(target.name, target.model, target.api_key_env, *limits)
    return EvalModel(
        "endpoint",
        fingerprint(target.name, agent.settings.model),
        lambda: nullcontext(agent),
        bench.evaluator,
        lambda: agent.require_answer(target.name),
        may_change=True,
    )
