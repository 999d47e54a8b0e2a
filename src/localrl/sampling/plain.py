"""The sampler that works for any model: left-padded batches, and a new cache for each reply."""

from collections.abc import Sequence

import torch

from localrl.models.policy import Policy
from localrl.sampling.drawing import Replies
from localrl.sampling.protocol import Decoding, Prompt, Sample


class PlainSampler:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        policy = self._policy
        width = max(len(prompt.ids) for prompt in prompts)
        ids = torch.tensor([[0] * (width - len(p.ids)) + p.ids for p in prompts], device=policy.device)
        mask = torch.tensor([[0] * (width - len(p.ids)) + [1] * len(p.ids) for p in prompts], device=policy.device)
        cache = None

        def advance(new: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            nonlocal cache
            positions = (seen.cumsum(dim=1) - 1).clamp(min=0)[:, -new.shape[1] :]
            inputs = {"attention_mask": seen, "position_ids": positions, "past_key_values": cache, "use_cache": True}
            output = policy.decode(new, **inputs)
            cache = output.past_key_values  # Unsloth reads the cache that it is given, but adds to another.
            last: torch.Tensor = output.last_hidden_state[:, -1]
            return last

        stride = max(policy.room.tokens // len(prompts), 1)
        for start in range(0, width, stride):
            hidden = advance(ids[:, start : start + stride], mask[:, : start + stride])

        replies = Replies(prompts, decoding)
        while True:
            replies.extend(policy.logits(hidden[replies.live]))
            if not replies.live:
                return replies.samples
            last = ids.new_tensor([[sample.ids[-1]] for sample in replies.samples])
            mask = torch.cat([mask, torch.ones_like(last)], dim=1)
            hidden = advance(last, mask)
