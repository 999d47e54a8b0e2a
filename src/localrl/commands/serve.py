"""`localrl serve`: from a target's name to a running service."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from localrl import console
from localrl.data.demand import Predictor
from localrl.errors import InputError
from localrl.export.manifest import Manifest
from localrl.harness.workspace import harness_tools
from localrl.models.source import adapter_settings, context_limit, is_merged, require_plain_lora
from localrl.recipe.endpoints import key_in
from localrl.recipe.loading import resolve
from localrl.recipe.model import ModelSettings
from localrl.recipe.schema import Recipe
from localrl.recipe.serving import ServeSettings
from localrl.recipe.stages import NO_TRAINING, POLICY_STAGES
from localrl.records import Episode, Task
from localrl.rollout.agents.client import named_endpoint
from localrl.rollout.requests import Agent, CompletionRequest
from localrl.runs.folder import RunFolder
from localrl.runs.redaction import Redactor
from localrl.runtime.loading import Runtime, load_gguf
from localrl.runtime.targets import (
    Target,
    named_recipe,
    require_gguf,
    require_known_base,
    resolve_target,
    run_elsewhere,
    with_model,
)
from localrl.sampling.protocol import Sampler
from localrl.serve.client import ClientEnv
from localrl.serve.local import BatchingSampler, LocalModel, LockedAgent
from localrl.serve.log import Log
from localrl.serve.requests import RequestError
from localrl.serve.router import PoolModel, Router
from localrl.serve.service import Service
from localrl.serve.upstream import UpstreamModel
from localrl.serve.workspaces import WorkspaceStore

_UNTRAINED_TEMPERATURE = 0.7


def serve(
    target: Target,
    overrides: Sequence[str],
    recipe_name: str | None,
    workspace: Path | None,
    log: Path | None,
    address: tuple[str, int],
    client_key_env: str | None,
) -> None:
    from localrl.serve.app import address_of, bind, build_app, server_for

    key = key_in(client_key_env, "--client-key-env") if client_key_env else None
    with bind(*address, bool(key)) as listener, opened(target, overrides, recipe_name, workspace, log, key) as service:
        server = server_for(build_app(service, key))
        console.say(f"Serving {', '.join(service.router.names)} at {address_of(listener)}")
        with suppress(KeyboardInterrupt):
            server.run([listener])


@contextmanager
def opened(
    target: Target,
    overrides: Sequence[str],
    recipe_name: str | None,
    workspace: Path | None = None,
    log: Path | None = None,
    key: str | None = None,
) -> Iterator[Service]:
    raw = (named_recipe(recipe_name) if recipe_name else target.recipe()) or {"agent": {"actions": "tools"}}
    target, own = _weights_of(target), raw.get("model") or {}
    raw |= NO_TRAINING | {"export": None, "serve": raw.get("serve") or {}, "model": _model_of(target, own)}
    verifier = (resolve_target(recipe_name) if recipe_name else target).verifier
    if own.get("adapter") == str(target.path) and "quantization" in own:  # The recipe says how this one is loaded.
        raw["model"]["quantization"] = own["quantization"]
    elif target.runs_here:
        require_known_base(target.path, raw["model"]["name"], overrides)
    with service_of(resolve(raw, overrides), target, verifier, workspace, log, key) as service:
        yield service


@contextmanager
def service_of(
    recipe: Recipe,
    target: Target,
    verifier: Path | None = None,
    workspace: Path | None = None,
    log: Path | None = None,
    key: str | None = None,
    others: Sequence[PoolModel] = (),
) -> Iterator[Service]:
    """The recipe's `model` is the target's, where that runs in transformers. All that is cheap is checked first."""
    settings = recipe.serve or ServeSettings()
    pool = _pool(recipe)
    names = {f"serve.pool.{name}.api_key_env": one.api_key_env for name, one in pool.items()}
    names["--api-key-env"] = target.api_key_env
    redact = Redactor([key or "", *(key_in(variable, setting) for setting, variable in names.items() if variable)])
    with ExitStack() as stack:
        runtime = _runtime(stack, recipe, target.runs_here and bool(recipe.model.adapter), verifier)
        client, predictor = ClientEnv.like(recipe.env, recipe.agent), Predictor.load(settings.router)
        home = WorkspaceStore(workspace, runtime.experience, redact) if workspace else None
        logged = Log(log, redact) if log else None
        helpers = runtime.auxiliary.for_evaluation(recipe.harness.verify, client.rate, "harness.verify.endpoint")
        members = [
            PoolModel(name, settings.pool[name].tier, _agent(stack, one, recipe, None)) for name, one in pool.items()
        ]
        members += [PoolModel(settings.name, settings.tier, _agent(stack, target, recipe, runtime)), *others]
        judge = helpers["verifier"]() if helpers else None
        if judge and recipe.harness.verify and recipe.harness.verify.by == "adapter":
            judge = LockedAgent(judge, recipe.agent.parallel)
        service = Service(recipe, client, Router(members, predictor), runtime.experience, redact, judge, home)
        service.log = logged
        for what, place in (("The workspace's files are in", home), ("The log is", logged)):
            if place:
                console.say(f"{what} {place.path}")
        yield service


def require_pool(recipe: Recipe) -> None:
    """Checks the pool's further models, as far as can be without loading one."""
    with ExitStack() as stack:
        for target in _pool(recipe).values():
            if target.kind == "endpoint":
                _upstream(stack, target, recipe, None)
            elif target.runs_here:
                _model_of(target, {})
            else:
                require_gguf(target.path)


def _pool(recipe: Recipe) -> dict[str, Target]:
    members = recipe.serve.pool.items() if recipe.serve else ()
    return {name: _weights_of(resolve_target(one.target, None, one.api_key_env)) for name, one in members}


def _weights_of(target: Target) -> Target:
    """For a run or an export, the GGUF build of the trained model, or else its adapter."""
    if target.kind not in ("run", "export"):
        return target
    run = target.run if target.kind == "run" else None
    folder, exported = (run.export, run.summary().export) if run else (target.path, None)
    builds = Manifest(folder).builds
    if run and exported is None:  # It has been trained further since.
        builds = [build for build in builds if _is_newer(folder / build["path"], run)]
    elif builds:  # Those of an earlier adapter stay in the folder.
        newest = (exported["builds"] if exported else builds)[-1]
        builds = [build for build in builds if build["adapter_digest"] == newest["adapter_digest"]]
    for format in ("gguf", *([] if run else ["merged", "fp8"])):
        if usable := [build for build in builds if build["format"] == format and build["ok"] is not False]:
            return Target(str(folder / max(usable, key=lambda build: build["bytes"])["path"]))
    if not run:
        raise InputError(f"{target.name} has no GGUF, merged or FP8 build to serve.")
    if stages := run.trained_stages():
        return Target(str(run.adapter(stages[-1])))
    raw = target.recipe() or {}
    if any(map(raw.get, POLICY_STAGES)):
        raise InputError(f"{target.name} has finished no training yet. Resume it first.")
    return Target(raw["model"]["adapter"] or raw["model"]["name"])


def _is_newer(build: Path, run: RunFolder) -> bool:
    return all(build.stat().st_mtime >= run.adapter(stage).stat().st_mtime for stage in run.trained_stages())


def _model_of(target: Target, trained: dict[str, Any]) -> dict[str, Any]:
    """A model with no adapter is run as it is stored, except on a GPU, whose memory is small."""
    if not target.runs_here:
        return run_elsewhere(trained)
    if target.kind == "adapter":
        require_plain_lora(target.path)
        own = adapter_settings(target.path) | {"precision": trained.get("precision", "auto")}
    else:
        from localrl.models.devices import pick_device

        as_stored = is_merged(target.model_name) or pick_device().type == "cpu"
        own = {"name": target.model_name, "adapter": None, "quantization": "none" if as_stored else "nf4"}
    usual = ModelSettings(name="any").max_length
    longest = min(trained.get("max_length", usual), context_limit(own["name"]) or usual)
    return with_model(trained, **own, max_length=longest)


def _runtime(stack: ExitStack, recipe: Recipe, adapted: bool, verifier: Path | None = None) -> Runtime:
    """It opens no environment, since the client takes that part."""
    bare = recipe.model_copy(update={"env": None})
    return stack.enter_context(Runtime(bare, True, adapted, verifier))


def _agent(stack: ExitStack, target: Target, recipe: Recipe, runtime: Runtime | None) -> Agent:
    """`runtime` is None for the pool's further models."""
    if target.kind == "endpoint":
        return _upstream(stack, target, recipe, recipe.agent.thinking if recipe.env and runtime else None)
    if target.runs_here:
        from localrl.sampling.policy_sampler import PolicySampler

        if runtime is None:
            model = ModelSettings.model_validate(_model_of(target, {"max_length": recipe.model.max_length}))
            runtime = _runtime(stack, recipe.model_copy(update={"model": model}), bool(model.adapter))
        recipe, chat, most = runtime.recipe, runtime.chat, recipe.agent.parallel
        runtime.policy.limits.rollouts = most  # It also bounds the conversations that stay cached.
        sampler: Sampler = PolicySampler(runtime.policy)
    else:
        require_gguf(target.path)
        from localrl.models.gguf import has_gpu

        sampler, chat = stack.enter_context(load_gguf(target.path, recipe.model.max_length, recipe.agent, True))
        where, most = "" if has_gpu() else ", on the CPU. For a GPU, serve the adapter, or Ollama with --recipe RUN", 1
        console.say(f"{target.path.name} runs in llama.cpp{where}.")
    batching = stack.enter_context(closing(BatchingSampler(sampler, most)))
    return LocalModel(batching, chat, recipe.agent, recipe.model.max_length, _UNTRAINED_TEMPERATURE)


def _upstream(stack: ExitStack, target: Target, recipe: Recipe, thinking: bool | None) -> Agent:
    """It is asked once, so that a wrong address, key or name is found at the start."""
    timeout = (recipe.serve or ServeSettings()).timeout
    settings = named_endpoint(target.name, target.model, target.api_key_env, timeout=timeout)
    upstream = stack.enter_context(closing(UpstreamModel(settings, thinking)))
    probe = Episode(Task("probe", "probe"), 1, opening="Say OK.")
    tools = harness_tools(recipe.harness) if recipe.agent.actions == "tools" else []
    try:
        upstream.reply([CompletionRequest(probe.prompt, tools, 0, probe, max_tokens=1)])
    except RequestError as refusal:
        if tools and "tool" in str(refusal):
            raise InputError(f"{refusal}\nThe harness needs tool calls. To do without, set harness.mode=off.") from None
        if refusal.status != 400:  # It is there, and only dislikes so short a reply.
            raise InputError(str(refusal)) from None
    return upstream
