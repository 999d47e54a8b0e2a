"""Holds `localrl plan` against the measured peak of tensor memory, on a model cut to a few layers with random weights.

    python -m benchmarks.plan_memory CONFIG_FOLDER [KEY=VALUE ...] [--lengths 256 1024]

The width and the vocabulary are the real ones. It measures every allocation of torch's, so the plan's margin is left
out. As the weights are most of such a model, it also compares what is left without them.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from benchmarks.random_nf4 import write_random_model
from localrl.data.examples import Example
from localrl.memory_plan.shape import read_shape
from localrl.memory_plan.tensors import Tensors
from localrl.models.logprobs import LOGIT_ROWS
from localrl.models.policy import Policy
from localrl.models.streamed import text_config
from localrl.preflight.longest import longest_episode
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import resolve
from localrl.recipe.model import AgentSettings
from localrl.recipe.sft import SftSettings
from localrl.records import Episode, Task, Tokens, Turn
from localrl.runs.folder import RunFolder
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.pool_size import free_bytes
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.train.grpo.update import Updater
from localrl.train.sft import train_sft

GIB = 2**30


class Peak(NamedTuple):
    """The planned and the measured memory of one phase, at one context length."""

    length: int
    phase: str
    planned: float
    measured: int
    weights: float


def make_model(source: Path, folder: Path) -> None:
    """Two layers: the first and the last, which in Qwen3.5 are of different kinds."""
    config = text_config(str(source))
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[0], kinds[-1]]
    config.num_hidden_layers = 2
    write_random_model(config, folder)


def held(policy: Policy) -> int:
    weights = list(policy.model.parameters())
    scales = [weight.quant_state.absmax for weight in weights if getattr(weight, "quant_state", None)]
    return sum(tensor.nbytes for tensor in weights + scales)


def added_at_peak(work: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in events]).cumsum(0).max())


def turns(policy: Policy) -> list[Tokens]:
    """The short one comes first in the packer's order, which is when a tree takes both."""
    lengths = sorted(longest_episode(policy))
    replies = [min(LOGIT_ROWS, length - 1) for length in lengths]
    return [
        Tokens(0, [index] * (length - reply), [index] * reply, [-12.0] * reply)
        for index, (length, reply) in enumerate(zip(lengths, replies, strict=True))
    ]


def sft(policy: Policy, settings: SftSettings) -> None:
    tokenizer = AutoTokenizer.from_pretrained(policy.settings.name)  # The trainer wants one.
    with tempfile.TemporaryDirectory() as folder:
        train_sft(policy, tokenizer, [Example(turns(policy))], settings, 0, RunFolder(Path(folder)))


def rollout(policy: Policy, settings: AgentSettings) -> None:
    prompts = [Prompt([index] * (policy.settings.max_length - 2), 0) for index in range(settings.parallel)]
    policy.limits.cached_tokens = settings.parallel * policy.settings.max_length
    complete(PolicySampler(policy), prompts, Decoding(1.0, 2, frozenset()))


def update(policy: Policy, settings: GrpoSettings) -> None:
    """A small step comes first, so that the optimizer's state is there."""
    updater, small = Updater(policy, settings), Tokens(0, [0], [0], [-12.0])
    for played in ([small], turns(policy)):
        episodes = [
            Episode(Task("t", "t"), 1, turns=[Turn({}, None, "", tokens=tokens)], rewards={"r": float(index == 0)})
            for index, tokens in enumerate([small, *played])
        ]
        updater.update([episodes])


def measure(model: Path | str, lengths: list[int], overrides: list[str]) -> Iterator[Peak]:
    policy = None
    for length in lengths:
        raw = {
            "model": {"name": str(model), "max_length": length, "token_budget": length},
            "env": {"name": "household"},
            "agent": {"parallel": 2},
            "sft": {"demonstrations": 1, "accumulation": 1},
            "grpo": {},
        }
        recipe = resolve(raw, overrides)
        shape, policy = read_shape(recipe.model), policy or Policy(recipe.model)
        policy.settings, policy.limits.tokens = recipe.model, recipe.model.token_budget
        policy.shares_prefixes = shape.can_share and recipe.model.share_prefixes
        planned = Tensors(recipe, shape, policy.dtype.itemsize, held(policy) + free_bytes(policy)).phases()
        for phase, section in ((sft, "sft"), (rollout, "agent"), (update, "grpo")):
            parts = planned[phase.__name__]
            measured = held(policy) + added_at_peak(partial(phase, policy, getattr(recipe, section)), policy.device)
            yield Peak(length, phase.__name__, sum(parts.values()), measured, parts["weights"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("config", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 1024])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_model(arguments.config, Path(folder))
        for length, phase, planned, measured, weights in measure(folder, arguments.lengths, arguments.overrides):
            rest = f"{(planned - weights) / GIB:.2f} and {(measured - weights) / GIB:.2f}"
            print(
                f"{length:5} tokens, {phase:7}: planned {planned / GIB:.2f} GiB, measured {measured / GIB:.2f}, "
                f"{planned / measured - 1:+.1%}. Without the weights, {rest}",
                flush=True,
            )


if __name__ == "__main__":
    main()
