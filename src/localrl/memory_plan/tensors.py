"""The bytes of tensors that each phase holds at its peak, when every episode fills the context and none shares a token.

The terms count what the layers keep for the backward pass. `benchmarks/plan_memory.py` holds them against measurement.
"""

import math

from localrl.memory_plan.advice import sft_stages
from localrl.memory_plan.shape import Shape
from localrl.models.logprobs import LOGIT_ROWS
from localrl.models.packing import HEADROOM
from localrl.recipe.schema import Recipe
from localrl.sampling.drafts import LONGEST_DRAFT
from localrl.sampling.paged import MOST_GATHERED
from localrl.sampling.pool_size import pool_tokens
from localrl.sampling.shared import LONGEST_RUN, MOST_DRAFTED
from localrl.train.optimizer import STATE_BYTES

Parts = dict[str, float]
_NF4_BYTES = 0.5 + 4 / 64
"""Each block of 64 weights has a scale in float32."""
_SEEN = 9 / 16
"""The share of a tree's keys that a block of its queries reads, on average, in eight blocks."""
_VLLM_SHARE = 0.78
"""Of a 24 GB GPU's free memory, weights included, as Unsloth's source sets it for standby."""
_VLLM_STANDBY_BYTES = 2**30
"""A guess at the CUDA graphs and buffers that vLLM keeps while the trainer works."""


class Tensors:
    """Estimates the peak bytes of each phase of a recipe, by kind of tensor."""

    def __init__(self, recipe: Recipe, shape: Shape, itemsize: int, memory: float = math.inf) -> None:
        """`memory` is the bytes that there are for tensors. A KV pool is sized by it."""
        self._memory = memory
        self._recipe = recipe
        self._model = recipe.model
        self._shape = shape
        self._bytes = itemsize
        self._shares = recipe.model.share_prefixes and shape.can_share
        self._own_layers = self._shares and recipe.model.backend in ("auto", "transformers")
        self._vllm = recipe.model.backend == "vllm"
        self.has_pool = self._own_layers or self._vllm
        self._quantized = recipe.model.quantization == "nf4" or shape.stored_in_4_bits
        self._adapter = shape.adapter(recipe.model.lora_rank)

    def phases(self, teacher: float = 0) -> dict[str, Parts]:
        """`teacher` is the bytes of the weights of distillation's teacher."""
        recipe, phases = self._recipe, {}
        longest = recipe.model.max_length * (HEADROOM if self._shares else 1)
        for name, fit in sft_stages(recipe).items():
            phases[name] = self._training(fit.batch_size * longest, logit_copies=4)
            phases[name]["activations"] += (fit.batch_size * longest) ** 2 * self._shares  # The tree's mask.
            if recipe.model.chat_template:  # TRL's loss copies the head, and takes and sums its whole gradient.
                phases[name]["logits"] += 3 * self._shape.vocabulary * self._shape.width * self._bytes
        if recipe.distill:
            phases["distill"] = self._training(max(longest, recipe.model.token_budget), logit_copies=3)
            phases["distill"]["teacher"] = teacher
            phases["distill_rollout"] = self._rollout(self._resident(optimizer=True) | {"teacher": teacher})
        if recipe.grpo or recipe.verifier or recipe.eval:
            phases["rollout"] = self._rollout(self._resident(optimizer=bool(recipe.grpo)))
        if recipe.grpo:
            phases["update"] = self._training(max(longest, recipe.model.token_budget), logit_copies=3)
            phases["update"]["stems"] = self._prefix_chunks()
            if recipe.grpo.asynchronous and not recipe.grpo.server:
                # The sampler holds a second copy while it switches to new weights.
                resident = self._resident(optimizer=True)
                rollout = self._rollout(resident, beside_training=True)
                phases["update"]["rollout"] = sum(rollout.values()) - sum(resident.values()) + self._frozen()
        if recipe.export:
            shape = self._shape
            phases["export"] = {"layer": 2 * 4 * max(shape.vocabulary * shape.width, shape.linear / shape.layers)}
        return phases

    def weights(self) -> float:
        saved = self._shape.linear * (self._bytes - _NF4_BYTES) if self._quantized else 0
        return self._shape.parameters * self._bytes - saved

    def _resident(self, optimizer: bool) -> Parts:
        return {
            "weights": self.weights(),
            "adapter": 4 * self._adapter,
            "optimizer": STATE_BYTES[self._model.optimizer] * self._adapter if optimizer else 0,
        }

    def _dequantized(self) -> float:
        return self._shape.largest_linear * self._bytes if self._quantized else 0

    def _training(self, tokens: float, logit_copies: int) -> Parts:
        """Logits are freed before the layers' backward pass begins, so only the larger of the two counts."""
        shape, size = self._shape, self._bytes
        attending, recurrent = self._attending_layer(tokens), self._recurrent_layer(tokens)
        backward = tokens * size * ((3 if self._own_layers else 2) * shape.mlp + 2 * shape.width) + self._dequantized()
        if self._model.gradient_checkpointing:
            kept = shape.layers * tokens * shape.width * size
            backward += max(attending, recurrent)
        else:
            kept = (shape.layers - shape.recurrent_layers) * attending + shape.recurrent_layers * recurrent
        kept += _SEEN * tokens**2 * size * shape.queries / shape.keys if self._own_layers else 0  # The blocks' masks.
        if self._shares and not self._own_layers:  # Unsloth is given the whole tree's mask, in the model's precision.
            kept += tokens**2 * size
        logits = min(LOGIT_ROWS, tokens) * shape.vocabulary * 4 * logit_copies + tokens * shape.width * (4 + size)
        parts = {"gradients": 4 * self._adapter, "activations": kept + backward, "logits": max(logits - backward, 0)}
        return self._resident(optimizer=True) | parts | ({"vllm": _VLLM_STANDBY_BYTES} if self._vllm else {})

    def _prefix_chunks(self) -> float:
        """The gradients of a shared context's keys and values. With checkpointing, they themselves are extra too."""
        copies = (1 + self._model.gradient_checkpointing) * self._own_layers
        return copies * self._shape.layers * self._model.max_length * 2 * self._shape.keys * self._bytes

    def _frozen(self) -> float:
        """What the sampler's copy of the policy does not share with it."""
        unpacked = self._shape.linear * self._bytes
        return self._adapter * self._bytes + unpacked * (self._quantized and unpacked <= self._model.unpack_gib * 2**30)

    def _around_attention(self) -> float:
        """For a token: two norms, which work in float32, and the MLP."""
        shape = self._shape
        return 2 * shape.width * (4 + self._bytes) + (2 if self._own_layers else 4) * shape.mlp * self._bytes

    def _attending_layer(self, tokens: float) -> float:
        shape, size = self._shape, self._bytes
        norms = 4 * (shape.queries + shape.keys) if shape.normed_heads else 0
        attention: float = size * (2 * shape.queries + 2 * shape.keys)
        if self._own_layers:  # Each block has its own copy of the keys and the values.
            attention = size * (3 * shape.queries + _SEEN * 8 * 2 * shape.keys)
        return tokens * (self._around_attention() + norms + attention)

    def _recurrent_layer(self, tokens: float) -> float:
        """The gated delta rule, as transformers computes it with no extra kernels: in float32, by chunks of 64."""
        shape = self._shape
        rule = shape.recurrent_width * (4 * 18 + self._bytes * 6) + 4 * shape.recurrent_state / 64
        return tokens * (self._around_attention() + rule) if shape.recurrent_layers else 0

    def _rollout(self, resident: Parts, beside_training: bool = False) -> Parts:
        shape, size, live = self._shape, self._bytes, self._recipe.agent.parallel
        length = self._model.max_length
        tokens = min(self._model.token_budget, live * length)
        one_layer = length * 2 * shape.keys * size
        cache: float = live * (shape.layers - shape.recurrent_layers) * one_layer
        mlp = tokens * size * (4 * shape.mlp + 3 * shape.width) + self._dequantized()
        unpacked, rows = 0.0, live
        if self._vllm:  # Its share holds the base's weights, its activations and its pool, which must fit one context.
            cache = max(_VLLM_SHARE * self._memory - self.weights() - mlp - _VLLM_STANDBY_BYTES, cache / live)
            return resident | {"kv_cache": cache, "activations": mlp, "vllm": _VLLM_STANDBY_BYTES}
        if self._own_layers:
            unpacked, rows = self._frozen(), live + min(live * LONGEST_DRAFT, MOST_DRAFTED)
            free, token_bytes = self._memory - sum(resident.values()) - unpacked, shape.layers * 2 * shape.keys * size
            cache = token_bytes * pool_tokens(live * length, length, token_bytes, free, beside_training)
            mask = tokens * length * shape.queries / shape.keys * (size + 1)
            gathered = min(max(live, tokens / LONGEST_RUN), max(MOST_GATHERED["cuda"] / length, 1))
            attention = gathered * one_layer + mask
        else:
            cache += live * shape.recurrent_layers * 4 * shape.recurrent_state
            attention = live * one_layer * shape.queries / shape.keys + tokens * length * (size + 1)
        rule = tokens * shape.recurrent_width * (4 * 14 + size * 6)
        attention += tokens * size * (5 * shape.queries + 2 * shape.width)
        return resident | {
            "kv_cache": cache,
            "activations": max(mlp, attention, rule) + unpacked,
            "logits": rows * shape.vocabulary * (3 * 4 + 2 * 8),  # A draw sums in float64.
        }
