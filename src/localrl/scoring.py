"""`localrl eval`: scores a run, an adapter, a model, a GGUF file or an endpoint, and writes nothing."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.models.source import is_adapter, is_merged, require_plain_lora
from localrl.recipe.loading import resolve
from localrl.recipe.schema import Recipe
from localrl.rollout.model_agent import ModelAgent
from localrl.targets import adapter_settings, named_recipe, recipe_around, run_around
from localrl.workbench import Workbench

Scores = dict[str, Any]
_NO_TRAINING = {"sft": None, "grpo": None, "export": None}


def score_target(
    target: str, overrides: Sequence[str], recipe_name: str | None, model: str | None, api_key_env: str | None
) -> Scores:
    is_endpoint = "://" in target
    if not is_endpoint and (model or api_key_env):
        raise InputError(f"--model and --api-key-env are for an endpoint, and {target} is not an address.")
    path = Path(target).expanduser().resolve()
    run = run_around(path)
    if recipe_name and run and path == run.path:
        raise InputError(f"{target} has its own recipe, so --recipe does not apply. Change it with key=value.")
    raw = named_recipe(recipe_name) if recipe_name else recipe_around(path) or named_recipe("quickstart")
    raw |= _NO_TRAINING | {"eval": raw.get("eval") or {}, "model": raw.get("model") or {}}

    if is_endpoint or path.is_file() or path.suffix == ".gguf":
        raw["model"] = {key: value for key, value in raw["model"].items() if key == "max_length"} | {"name": "served"}
        if is_endpoint:
            return {"endpoint": _score_endpoint(target, model, api_key_env, resolve(raw, overrides))}
        return {"gguf": _score_gguf(path, resolve(raw, overrides))}

    trained = {stage: run.adapter(stage) for stage in run.trained_stages()} if run else {}
    merged = is_merged(str(path) if path.exists() else target)
    if path in trained.values() and not recipe_name:
        raw["eval"]["models"] = [path.parent.name]
    elif not run or path != run.path:
        raw["model"] |= _model_settings(target, path, raw["model"] if run else {}) | (
            {"quantization": "none"} if merged else {}
        )
        raw["eval"]["models"], trained = ["start" if raw["model"]["adapter"] else "base"], {}
    recipe = resolve(raw, overrides)
    if recipe.model.adapter:
        require_plain_lora(Path(recipe.model.adapter))
    with closing(Workbench(recipe, adapted=not merged)) as bench:
        models = bench.models_to_score(trained)
        scores = {name: bench.score(name, adapter, bench.experience)[0] for name, adapter in models.items()}
    return {"merged": scores["base"]} if merged else scores


def _model_settings(target: str, path: Path, of_run: dict[str, Any]) -> dict[str, Any]:
    if is_adapter(path):
        stored = adapter_settings(path)
        quantization = of_run.get("quantization", stored["quantization"])
        return {"name": stored["name"], "adapter": str(path), "quantization": quantization}
    return {"name": target, "adapter": None}


def _score_gguf(path: Path, recipe: Recipe) -> Scores:
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. Name one, or a run, an adapter, a model or an endpoint.")
    from localrl.models.gguf import GgufModel
    from localrl.sampling.llama_cpp import LlamaCppSampler

    assert recipe.eval
    with closing(Workbench(recipe)) as bench, closing(GgufModel(path, recipe.model.max_length)) as model:
        assert bench.driver
        _mention_experience(bench)
        tools = recipe.agent.actions == "tools"
        chat = ChatFormat(model.tokenizer, recipe.agent.thinking, tools, model.tokenizer.stop_ids)
        agent = ModelAgent(LlamaCppSampler(model), chat, recipe, recipe.eval.temperature)
        bench.driver = bench.driver.one_at_a_time()
        return bench.score_agent(path.name, agent, bench.experience)[0]


def _score_endpoint(address: str, model: str | None, api_key_env: str | None, recipe: Recipe) -> Scores:
    from localrl.rollout.endpoint_agent import EndpointAgent, scored_endpoint

    settings = scored_endpoint(address, model, api_key_env, recipe)
    with closing(Workbench(recipe)) as bench:
        _mention_experience(bench)
        return bench.score_agent(settings.model, EndpointAgent(settings, recipe), bench.experience)[0]


def _mention_experience(bench: Workbench) -> None:
    harness = bench.recipe.harness
    if harness.mode != "off" and harness.experience and not harness.experience_file:
        console.warn("There is no experience to recall. For a model that localrl trained, add --recipe RUN.")
