"""Counts the kernels, host synchronisations and bytes of one decode step, on the tests' simulated GPU.

    python -m benchmarks.decode_step [--batch 8] [--context 1000]

The model has the layers and attention heads of Qwen3-8B, in NF4 and bfloat16 with an adapter. Its width, MLP and
vocabulary are small, which changes none of these counts. Models of two and three layers give the count for a layer.
"""

import argparse
import random
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from localrl.models.policy import Policy
from localrl.recipe.model import ModelSettings
from localrl.sampling.paged import KVPool, TokenSpan
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Decoding, Prompt
from tests.support.gpu import Event, simulated_gpu

LAYERS, HEADS, KEY_HEADS, HEAD_WIDTH = 36, 32, 8, 128
_VOCABULARY, _WIDTH = 512, 64
_ENDLESS = Decoding(1.0, 10**6, frozenset())


class Counts(NamedTuple):
    """The cost of a decode step. The last four are for all 36 layers."""

    kernels_a_layer: int
    attention_over_cache: float
    """The bytes that attention reads and writes, over those of the contexts' keys and values."""
    kernels: int
    reads: int
    uploads: int
    mask_copies: int


def count(batch: int, context: int) -> Counts:
    two, three = (_events(layers, batch, context) for layers in (2, 3))

    def in_all(kind: str, layers: int = LAYERS) -> int:
        small, large = (sum(event.kind == kind for event in events) for events in (two, three))
        return small + (layers - 2) * (large - small)

    small, large = (sum(e.moved for e in events if e.file in ("paged.py", "attention.py")) for events in (two, three))
    cache = batch * context * 2 * KEY_HEADS * HEAD_WIDTH * 2
    totals = map(in_all, ("kernel", "read", "upload", "mask copy"))
    return Counts(in_all("kernel", 3) - in_all("kernel", 2), (large - small) / cache, *totals)


def _events(layers: int, batch: int, context: int) -> list[Event]:
    sizes = {"vocab_size": _VOCABULARY, "hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH, "head_dim": HEAD_WIDTH}
    config = transformers.AutoConfig.for_model(
        "qwen3", num_hidden_layers=layers, num_attention_heads=HEADS, num_key_value_heads=KEY_HEADS, **sizes
    )
    rng = random.Random(0)
    prompts = [Prompt([row, *rng.choices(range(_VOCABULARY), k=context - 3)], row) for row in range(batch)]
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        with simulated_gpu() as gpu:
            policy = Policy(ModelSettings(name=folder, lora_rank=32, unpack_gib=0))
            policy.shares_prefixes, policy.limits.cached_tokens = True, batch * context
            sampler = PolicySampler(policy)
            blank: torch.Tensor = policy.head_weight.new_zeros(1, _WIDTH)

            def skipped(pool: KVPool, policy: Policy, spans: list[TokenSpan]) -> torch.Tensor:
                return blank.expand(sum(span.outputs for span in spans), -1)

            with mock.patch.object(KVPool, "compute", skipped):  # Prefill is slow here, and its numbers do not matter.
                sampler.advance(prompts, _ENDLESS)
            sampler.advance(prompts, _ENDLESS)
            with gpu.recording() as events:
                sampler.advance(prompts, _ENDLESS)
    return list(events)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=1000)
    arguments = parser.parse_args()
    for name, value in count(arguments.batch, arguments.context)._asdict().items():
        print(f"{name.replace('_', ' '):21} {round(value, 2):,}")


if __name__ == "__main__":
    main()
