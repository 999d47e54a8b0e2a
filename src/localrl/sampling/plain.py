"""The sampler that works for any model: left-padded batches, and a new cache for each reply."""

from collections.abc import Sequence

import torch

from localrl.models.policy import Policy
from localrl.sampling.decode import Decoder, decode_step
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class PlainSampler(Sampler):
    """Samples a whole batch to its end, through the model's own attention and cache."""

    def __init__(self, policy: Policy, version: int | None = None) -> None:
        self._policy = policy
        self._version = version

    @torch.no_grad()
    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        policy = self._policy
        width = max(len(prompt.ids) for prompt in prompts)
        ids = torch.tensor([[0] * (width - len(p.ids)) + p.ids for p in prompts], device=policy.device)
        mask = torch.tensor([[0] * (width - len(p.ids)) + [1] * len(p.ids) for p in prompts], device=policy.device)
        cache = None

        def feed(new: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            nonlocal cache
            positions = (seen.cumsum(dim=1) - 1).clamp(min=0)[:, -new.shape[1] :]
            inputs = {"attention_mask": seen, "position_ids": positions, "past_key_values": cache, "use_cache": True}
            output = policy.decode(new, **inputs)
            cache = output.past_key_values  # Unsloth reads the cache that it is given, but adds to another.
            last: torch.Tensor = output.last_hidden_state[:, -1]
            return last

        stride = max(policy.limits.tokens // len(prompts), 1)
        for start in range(0, width, stride):
            hidden = feed(ids[:, start : start + stride], mask[:, : start + stride])

        decoders = [Decoder(prompt) for prompt in prompts]
        while True:
            live = [row for row, decoder in enumerate(decoders) if not decoder.ended]
            decode_step([decoders[row] for row in live], policy.logits(hidden[live]), decoding, self._version)
            if all(decoder.ended for decoder in decoders):
                return [decoder.sample for decoder in decoders]
            last = ids.new_tensor([[decoder.sample.ids[-1]] for decoder in decoders])
            mask = torch.cat([mask, torch.ones_like(last)], dim=1)
            hidden = feed(last, mask)
