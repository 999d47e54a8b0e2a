"""What a training stage needs to sample episodes."""

from dataclasses import dataclass

from localrl.chat.format import ChatFormat
from localrl.models.policy import Policy
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.engine import RolloutEngine
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Sampler


@dataclass(frozen=True)
class Actor:
    """The policy being trained, its chat format, the engine that it plays in, and the run's seed."""

    policy: Policy
    chat: ChatFormat
    engine: RolloutEngine
    seed: int

    def agent(self, temperature: float, sampler: Sampler | None = None) -> ModelAgent:
        """By default it samples from the policy's present weights, and is valid until they change."""
        sampler, max_length = sampler or PolicySampler(self.policy), self.policy.settings.max_length
        return ModelAgent(sampler, self.chat, self.engine.spec.agent, max_length, temperature)
