"""Measures this machine's speed on a recipe's model, without its weights.

A few layers of the real width are given random weights, and timed at two depths. A straight line through the two gives
the time of all the layers, with the cost that a pass has at any depth counted once.
"""

import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median

from localrl.commands.doctor.tiny import byte_tokenizer
from localrl.commands.plan.night import TokenSeconds
from localrl.models.batch_limits import release
from localrl.models.devices import now, pick_device, pick_dtype
from localrl.models.packing import segments
from localrl.models.passes import run, within_memory
from localrl.models.policy import Policy
from localrl.models.prefix_chunks import Chunk
from localrl.models.random_weights import write_random_weights
from localrl.models.source import layer_kinds
from localrl.models.streamed import text_config
from localrl.recipe.model import AgentSettings
from localrl.recipe.schema import Recipe
from localrl.records import Tokens
from localrl.runtime.loading import load_chat, load_policy
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Decoding, Prompt, complete

_VOCABULARY = 4096
"""A real one takes gigabytes to write, and little of a pass's time."""
_LONGEST_CONTEXT = 1024
_REPLY = 16


def measure_speed(recipe: Recipe, batch: int) -> tuple[TokenSeconds, bool]:
    """For `batch` replies at once. It also says whether prefixes are shared."""
    kinds = layer_kinds(text_config(recipe.model.name), recipe.model.max_length)
    depths = (2, 6) if len(set(kinds)) == 1 else (4, 8)  # A hybrid model repeats its pattern every four layers.
    if len(kinds) <= depths[1]:
        return _measure(recipe, batch, len(kinds))
    (shallow, _), (deep, shares) = (_measure(recipe, batch, depth) for depth in depths)
    whole = (extrapolated(*times, depths, len(kinds)) for times in zip(shallow, deep, strict=True))
    return TokenSeconds(*whole), shares


def extrapolated(shallow: float, deep: float, depths: tuple[int, int], layers: int) -> float:
    """Noise cannot make the layers cost more than all of the deeper time, or less than a quarter of it."""
    most = deep / depths[1]
    per_layer = min(max((deep - shallow) / (depths[1] - depths[0]), most / 4), most)
    return deep + per_layer * (layers - depths[1])


def _measure(recipe: Recipe, batch: int, depth: int) -> tuple[TokenSeconds, bool]:
    with tempfile.TemporaryDirectory(prefix="localrl-") as folder:
        policy = _stand_in(recipe, depth, Path(folder))
        context = max(min(recipe.model.max_length // 4, _LONGEST_CONTEXT), 2)
        _sampling(policy, 2, context)  # The first pass of a shape chooses its kernels.
        sampling = _sampling(policy, batch, context)
        result = TokenSeconds(*sampling, min(_training(policy, context) for _ in range(2))), policy.shares_prefixes
    del policy
    release()
    return result


def _stand_in(recipe: Recipe, depth: int, folder: Path) -> Policy:
    model, tokenizer = recipe.model, byte_tokenizer(_VOCABULARY)
    config = text_config(model.name)
    in_4_bits = model.quantization == "nf4" or hasattr(config, "quantization_config")
    share = depth / config.num_hidden_layers
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = kinds[:depth]
    if config.is_heterogeneous:  # Gemma 4. Its first layers stand for the others, and lend them no keys.
        config.per_layer_config, config.num_kv_shared_layers = None, 0
        config.vocab_size_per_layer_input = _VOCABULARY
    config.num_hidden_layers, config.vocab_size = depth, _VOCABULARY
    config.bos_token_id, config.pad_token_id, config.eos_token_id = None, None, tokenizer.eos_token_id
    write_random_weights(config, folder, pick_dtype(model.precision, pick_device()), in_4_bits)
    tokenizer.save_pretrained(folder)
    changes = {"name": str(folder), "adapter": None, "chat_template": None, "backend": "transformers"}
    model = model.model_copy(update=changes | {"unpack_gib": model.unpack_gib * share})
    chat = load_chat(model, AgentSettings(), tools=False, quiet=True)
    return load_policy(recipe.model_copy(update={"model": model}), chat, adapted=True)


def _sampling(policy: Policy, batch: int, context: int) -> tuple[float, float]:
    """The last prompt's first token ends the prefill, and its later ones give the time of a decoding step."""
    times: list[float] = []

    def watch(_: list[int]) -> bool:
        times.append(now())
        return True

    prompts = [Prompt(_tokens(context, seed), seed, watch=None if seed < batch - 1 else watch) for seed in range(batch)]
    with closing(PolicySampler(policy)) as sampler:
        started = now()
        complete(sampler, prompts, Decoding(1.0, _REPLY, frozenset()))
    step = median(later - earlier for earlier, later in pairwise(times))
    return (times[0] - started) / (batch * context), step / min(batch, policy.limits.rollouts or batch)


def _training(policy: Policy, context: int) -> float:
    count = max(min(policy.limits.tokens // (context + _REPLY), 4), 1)
    sequences = [segments([Tokens(0, _tokens(context, seed), _tokens(_REPLY, seed))])[0] for seed in range(count)]

    def train(chunks: list[Chunk]) -> bool:
        run(policy, chunks, 1.0, lambda _, logprobs: logprobs.mean())
        return True

    started = now()
    within_memory(policy, sequences, train)
    return (now() - started) / (count * (context + _REPLY))


def _tokens(count: int, seed: int) -> list[int]:
    return Random(seed).choices(range(_VOCABULARY), k=count)
