"""The checks of the acceptance run. None depends on another having passed."""

import math
import shutil
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

import localrl
from benchmarks.gpu.rig import GIB, Rig
from benchmarks.plan_memory import measure
from benchmarks.step_side import our_step
from benchmarks.step_trl import trl_step
from localrl.data.examples import Example
from localrl.errors import CheckError
from localrl.models.batch_limits import release
from localrl.models.devices import now
from localrl.models.logprobs import token_logprobs
from localrl.models.packing import Segment, pack, segments
from localrl.models.passes import divide, run
from localrl.models.policy import Policy, Weights
from localrl.preflight.agreement import nudged
from localrl.preflight.longest import try_longest_grpo
from localrl.preflight.sharing import GRADIENT_ROUNDING
from localrl.recipe.loading import resolve
from localrl.recipe.sft import SftSettings
from localrl.records import Episode, Tokens
from localrl.rewards.combined import Rewards
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_episodes, read_metrics
from localrl.runtime.loading import Runtime
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Decoding, Prompt, Sample
from localrl.train.grpo.advantages import load_estimator
from localrl.train.grpo.gradient import examples_of
from localrl.train.grpo.trainer import GrpoTrainer
from localrl.train.sft import train_sft

_TEMPERATURE = 0.8
_SFT_STEPS = 8
_LEAST_SPEEDUP = 3
_PLAN_ERROR = 0.1
_TINY_PLAN_SLACK = 2**26
"""Bytes. A tiny model's memory is mostly buffers that the plan does not count."""
_RESUMED_ERROR = 0.2
"""CUDA's backward pass of attention is not deterministic. Losing the optimizer's state gives over 0.5."""


@dataclass(frozen=True)
class Verdict:
    """What one check found."""

    ok: bool
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def start_up(rig: Rig) -> Verdict:
    """What every run does first: the fast paths against the plain one, and a pass over the longest episode."""
    policy = rig.policy()
    try_longest_grpo(policy)
    detail = f"the {policy.sampler} sampler, in {str(policy.dtype).removeprefix('torch.')}"
    return Verdict(policy.sampler == "shared", f"{detail}, and an episode of {policy.settings.max_length} tokens fits")


def sampler_against_trainer(rig: Rig) -> Verdict:
    """Prompts share half their tokens. Decoding is timed over the later half of the calls, which prefill nothing."""
    policy, scale, gaps, speeds = rig.policy(), rig.scale, [], {}
    policy.set_weights(nudged(policy.weights()))
    shared, decoding = rig.tokens(scale.context // 2, 0), Decoding(_TEMPERATURE, scale.reply, frozenset())
    for size in scale.batches:
        prompts = [Prompt(shared + rig.tokens(scale.context // 2, seed), seed) for seed in range(1, size + 1)]
        samples, ends = dict[Prompt, Sample](), [now()]
        with closing(PolicySampler(policy)) as sampler:
            while left := [prompt for prompt in prompts if prompt not in samples]:
                answers = zip(left, sampler.advance(left, decoding), strict=True)
                samples |= {prompt: sample for prompt, sample in answers if sample}
                ends.append(now())
        calls = len(ends) - 1
        seconds = (ends[-1] - ends[calls // 2]) * calls / (calls - calls // 2)
        speeds[str(size)] = round(size * scale.reply / seconds)
        del sampler
        release()
        for prompt in (prompts[0], prompts[-1]):
            trained = _logprobs(policy, segments([Tokens(0, prompt.ids, samples[prompt].ids)]), _TEMPERATURE)
            gaps.append((trained - torch.tensor(samples[prompt].logprobs)).abs().mean().item())
    gap = torch.tensor(gaps).max().item()
    detail = f"log-probs differ by {gap:.2g}, of {policy.rounding:g} allowed"
    return Verdict(gap <= policy.rounding, detail, {"decode_tokens_per_second": speeds})


def tree_against_flat(rig: Rig) -> Verdict:
    """The tree is taken whole, and in chunks behind a shared prefix. Flat is one plain pass for each sequence."""
    policy, scale = rig.policy(), rig.scale
    policy.set_weights(nudged(policy.weights()))
    shared = rig.tokens(scale.context // 2, 0)
    turns = [
        Tokens(0, shared + rig.tokens(scale.context // 4, seed), rig.tokens(scale.reply, 100 + seed))
        for seed in range(1, 5)
    ]
    sequences = [segments([turn])[0] for turn in turns]

    def taken() -> torch.Tensor:
        gradient = torch.cat([p.grad.flatten().cpu() for p in policy.parameters().values() if p.grad is not None])
        policy.model.zero_grad()
        return gradient

    with policy.training():
        for sequence in sequences:
            token_logprobs(policy, next(pack([sequence], 1, share=False))).sum().backward()
    flat, errors = taken(), []
    for budget in (scale.token_budget, 0):
        run(policy, divide(policy, sequences, budget), 1.0, lambda _, logprobs: logprobs.sum())
        errors.append(_relative_error(taken(), flat))
    allowed = GRADIENT_ROUNDING[policy.dtype == torch.float32]
    detail = f"the gradient is off by {errors[0]:.2g} whole and {errors[1]:.2g} in chunks, of {allowed:g} allowed"
    return Verdict(policy.shares_prefixes and all(error <= allowed for error in errors), detail)


def sft(rig: Rig) -> Verdict:
    """TRL's trainer must see localrl's own loss, and lower it."""
    runtime, scale, folder = rig.runtime(), rig.scale, RunFolder(rig.folder / "sft")
    policy = runtime.policy
    turns = [Tokens(0, rig.tokens(scale.context, seed), rig.tokens(scale.reply, 100 + seed)) for seed in (1, 2)]
    sequences = [segments([turn])[0] for turn in turns]
    before = -_logprobs(policy, sequences).mean().item()
    settings = SftSettings(demonstrations=1, epochs=_SFT_STEPS, batch_size=1, accumulation=2, learning_rate=1e-4)
    train_sft(policy, runtime.chat.tokenizer, [Example([turn]) for turn in turns], settings, 0, folder)
    seen, after = read_metrics(folder.metrics)[0]["loss"], -_logprobs(policy, sequences).mean().item()
    detail = f"the loss went from {before:.3f}, which the trainer saw as {seen:.3f}, to {after:.3f}"
    return Verdict(abs(seen - before) <= policy.rounding and after < before, detail)


def grpo_update(rig: Rig) -> Verdict:
    """One whole step must move every adapted layer, and toward the replies with the higher rewards."""
    runtime = rig.runtime()
    policy, settings, start = runtime.policy, runtime.recipe.grpo, runtime.policy.weights()
    assert settings
    with closing(GrpoTrainer(runtime.actor, settings, Rewards(settings), runtime.experience)) as trainer:
        episodes, metrics = trainer.step(1)
    groups = (episodes[at : at + settings.group_size] for at in range(0, len(episodes), settings.group_size))
    examples = [example for group in groups for example in examples_of(group, load_estimator(settings), 1)]
    sequences = [example.segment for example in examples]
    after = _logprobs(policy, sequences)
    with policy.using(start):
        moved = after - _logprobs(policy, sequences)
    gain = (moved * torch.tensor([value for example in examples for value in example.advantages])).mean().item()
    layers = [bool(weight.any()) for name, weight in policy.parameters().items() if ".lora_B" in name]
    detail = f"{sum(layers)} of {len(layers)} layers moved, the objective rose by {gain:.2g}, "
    detail += f"and the sampler gap was {metrics['sampler_gap']:.2g}"
    speed = round(metrics["packed_tokens"] / max(metrics["seconds"]["update"], 0.01))
    is_sound = all(layers) and gain > 0 and metrics["sampler_gap"] <= policy.rounding
    return Verdict(is_sound, detail, {"training_tokens_per_second": speed})


def resuming(rig: Rig) -> Verdict:
    """A copy of a run, as a kill after its first step would leave it, must take the same second step."""
    runtime, whole, stopped = rig.runtime(), RunFolder(rig.folder / "whole"), RunFolder(rig.folder / "stopped")
    settings, after_one = runtime.recipe.grpo, Weights()
    assert settings
    settings = settings.model_copy(update={"tasks_per_step": 1})

    class Copied(GrpoTrainer):
        def step(self, step: int) -> tuple[list[Episode], dict[str, Any]]:
            if step == 2:
                shutil.copytree(whole.path, stopped.path)
                after_one.update(runtime.policy.weights())
            return super().step(step)

    updates, replies = [], []
    for kind, folder in ((Copied, whole), (GrpoTrainer, stopped)):
        kind(rig.runtime().actor, settings, Rewards(settings), runtime.experience).train(folder, lambda: None)
        updates.append(torch.cat([(w - after_one[name]).flatten() for name, w in runtime.policy.weights().items()]))
        played = read_episodes(folder.episodes / "grpo-000002.jsonl")
        replies.append([[turn.message for turn in episode.turns] for episode in played])
        shutil.rmtree(folder.path)
        release()
    error, same = _relative_error(updates[1], updates[0]), replies[0] == replies[1]
    allowed = _RESUMED_ERROR if rig.device.type == "cuda" else 0
    detail = f"{'the same' if same else 'other'} episodes, and an update that is off by {error:.2g}"
    return Verdict(same and error <= allowed, f"{detail}, of {allowed:g} allowed")


def merged_export(rig: Rig) -> Verdict:
    return _export(rig, "merged")


def fp8_export(rig: Rig) -> Verdict:
    return _export(rig, "fp8")


def memory_plan(rig: Rig) -> Verdict:
    """Each phase's tensors at their peak, on the longest episode, without the plan's margin."""
    rig.unload()
    model = rig.recipe()["model"]
    overrides = [f"model.{key}={model[key]}" for key in ("lora_rank", "lora_alpha", "token_budget", "unpack_gib")]
    overrides.append(f"agent.parallel={min(rig.scale.batches)}")
    peaks = list(measure(rig.model(), [rig.scale.max_length], overrides))
    errors = {peak.phase: peak.planned / peak.measured - 1 for peak in peaks}
    if rig.tiny:
        ok = all(peak.measured <= (1 + _PLAN_ERROR) * peak.planned + _TINY_PLAN_SLACK for peak in peaks)
    else:
        ok = all(abs(error) <= _PLAN_ERROR for error in errors.values())
    sizes = {p.phase: {"planned": round(p.planned / GIB, 3), "measured": round(p.measured / GIB, 3)} for p in peaks}
    detail = ", ".join(f"{phase} {error:+.0%}" for phase, error in errors.items())
    return Verdict(ok, f"the plan is off by: {detail}", {"memory_gib": sizes})


def step_against_trl(rig: Rig) -> Verdict:
    """Both play the same tasks from a new adapter. TRL samples with transformers, and trains two episodes at a time."""
    rig.unload()
    with Runtime(resolve(rig.recipe(), ())) as runtime:
        ours = our_step(runtime, 1, with_real_rewards=False)["seconds"]["step"]
        runtime.unload()
        theirs = trl_step(runtime, 1, {"use_vllm": False, "per_device_train_batch_size": 2})["seconds"]["step"]
    figures = {"step_seconds": {"localrl": round(ours, 2), "trl": round(theirs, 2)}}
    detail = f"{theirs / ours:.1f} times as fast as TRL" + ("" if rig.tiny else f", of {_LEAST_SPEEDUP} wanted")
    ok = rig.tiny or theirs >= _LEAST_SPEEDUP * ours
    return Verdict(ok, detail, figures | {"speedup_over_trl": round(theirs / ours, 2)})


def _export(rig: Rig, build: str) -> Verdict:
    """Through `localrl export`, with its usual limits. The adapter is noise, enough to outweigh FP8's rounding."""
    rig.unload()
    adapter = rig.folder / f"adapter-{build}"
    policy = Policy(resolve(rig.recipe(rig.scale.export_layers), ()).model)
    generator = torch.Generator().manual_seed(0)
    width, rank = rig.scale.shape["hidden_size"], rig.scale.lora_rank
    spread = 0.005 * math.sqrt(width / rank)  # The adapter's output is then about half of its layer's.
    noise = {name: spread * torch.randn(w.shape, generator=generator) for name, w in policy.weights().items()}
    policy.set_weights(policy.weights() | {name: weight for name, weight in noise.items() if ".lora_B" in name})
    policy.save(adapter)
    del policy
    release()
    try:
        (entry,) = localrl.export_model(adapter, [f"export.to={build}"])["builds"]
    except CheckError as failure:
        (entry,) = failure.result["builds"]
    shutil.rmtree(adapter)
    found = f"KL {entry['kl']:.2g} against the base's {entry['kl_base']:.2g}" if entry["kl"] is not None else "no KL"
    return Verdict(entry["ok"] is True, " ".join([f"{found}, in {entry['runtime']}.", *entry["problems"]]))


@torch.no_grad()
def _logprobs(policy: Policy, sequences: list[Segment], temperature: float = 1.0) -> torch.Tensor:
    """Each sequence is read alone, with no mask, no padding and no fused layer."""
    with policy.training():
        packs = (next(pack([sequence], 1, share=False)) for sequence in sequences)
        return torch.cat([token_logprobs(policy, packed, temperature).cpu() for packed in packs])


def _relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).double().norm() / wanted.double().norm())
