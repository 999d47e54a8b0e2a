"""The agents that help a policy: its verifier, the consolidator of its experience, and its teacher."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.envs.protocol import Rate
from localrl.errors import InputError
from localrl.models.source import adapter_settings, load_tokenizer, require_plain_lora
from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.harness import ConsolidatorSettings, VerifySettings
from localrl.recipe.model import AgentSettings, ModelSettings
from localrl.recipe.sft import VerifierSettings
from localrl.rollout.agents.expert import ExpertVerifier
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.engine import AuxiliaryAgents
from localrl.rollout.requests import Agent

if TYPE_CHECKING:
    from localrl.models.policy import Policy

Local = Callable[[], "tuple[Policy, ChatFormat]"]
"""Loads the policy, where it is a local model with an adapter that can be switched."""


class AuxiliaryModels:
    """Loads the verifier and the consolidator. They share the policy's base model where they can."""

    def __init__(
        self,
        agent: AgentSettings,
        max_length: int,
        taught: VerifierSettings | None,
        local: Local | None,
        own_verifier: Path | None,
    ) -> None:
        self._agent, self._max_length, self._taught, self._local = agent, max_length, taught, local
        self.own_verifier = own_verifier
        self._endpoints: dict[EndpointSettings, Agent] = {}
        self._mentioned: set[str] = set()
        self._apart: dict[Path, tuple[Policy, ChatFormat]] = {}

    def unload(self) -> None:
        self._apart.clear()

    def for_training(self, settings: ConsolidatorSettings | None) -> AuxiliaryAgents:
        return {"consolidator": lambda: self.consolidator(settings)} if settings else {}

    def consolidator(self, settings: ConsolidatorSettings) -> Agent:
        if settings.endpoint:
            return self._endpoint(settings.endpoint, "harness.consolidator.endpoint")
        from localrl.sampling.policy_sampler import OtherAdapterSampler

        assert self._local
        policy, chat = self._local()
        return ModelAgent(OtherAdapterSampler(policy, None), chat, self._agent, self._max_length, 0.0)

    def for_evaluation(self, settings: VerifySettings | None, rate: Rate | None, setting: str) -> AuxiliaryAgents:
        """Checks what can be checked without loading a model."""
        if settings is None or settings.by == "policy":
            return {}
        if settings.endpoint:
            agent = self._endpoint(settings.endpoint, setting)
            return {"verifier": lambda: agent}
        if settings.by == "expert":
            if rate is None:
                raise InputError(f"Only the household's expert can rate actions. Set {setting}.")
            return {"verifier": lambda: ExpertVerifier(rate)}
        if (adapter := Path(settings.adapter) if settings.adapter else self.own_verifier) is None:
            raise InputError("There is no distilled verifier. Name one in verify.adapter, or add a verifier section.")
        if settings.adapter:
            load_tokenizer(self._settings_of(adapter))
            require_plain_lora(adapter)
        elif self._taught:
            self._warn_of_mismatch(settings, self._taught)
        return {"verifier": lambda: self._distilled(adapter)}

    def _warn_of_mismatch(self, used: VerifySettings, taught: VerifierSettings) -> None:
        mismatches = {
            f"learns duels, and is to be used {used.method}": used.method in ("listwise", "pointwise"),
            "learns with another `reasoning` than it is to be used with": used.reasoning != taught.reasoning,
            "may learn longer verdicts than verify.max_tokens": used.reasoning and used.max_tokens < taught.max_tokens,
        }
        for problem in {problem for problem, found in mismatches.items() if found} - self._mentioned:
            console.warn(f"The verifier {problem}, so its verdicts may be unreadable.")
            self._mentioned.add(problem)

    def _settings_of(self, adapter: Path) -> ModelSettings:
        """The model that an adapter was trained on, in this machine's precision."""
        stored = adapter_settings(adapter) | {"precision": "auto", "max_length": self._max_length}
        return ModelSettings.model_validate(stored)

    def _endpoint(self, settings: EndpointSettings, setting: str) -> Agent:
        from localrl.rollout.agents.endpoint import EndpointAgent

        if settings not in self._endpoints:
            agent = EndpointAgent(settings, key_setting=f"{setting}.api_key_env")
            agent.require_answer(setting)
            self._endpoints[settings] = agent
        return self._endpoints[settings]

    def _distilled(self, adapter: Path) -> Agent:
        """It shares the policy's base where it can, and is otherwise loaded beside it."""
        from localrl.sampling.policy_sampler import OtherAdapterSampler, PolicySampler

        if self._local:
            policy, chat = self._local()
            if weights := policy.weights_in(adapter):
                return ModelAgent(OtherAdapterSampler(policy, weights), chat, self._agent, self._max_length, 0.0)
        if adapter not in self._apart:
            settings = self._settings_of(adapter)
            tokenizer, stops = load_tokenizer(settings)
            chat = ChatFormat(tokenizer, stops=stops)
            self._apart[adapter] = load_auxiliary(settings, chat), chat
        policy, chat = self._apart[adapter]
        return ModelAgent(PolicySampler(policy), chat, self._agent, self._max_length, 0.0)


def load_auxiliary(settings: ModelSettings, chat: ChatFormat) -> "Policy":
    """Loads a teacher or a verifier beside the policy."""
    from localrl.models.policy import Policy
    from localrl.preflight.sharing import PROBE, choose_paths

    model = Policy(settings, adapted=bool(settings.adapter))
    choose_paths(model, chat.encode(PROBE))
    return model


def require_teacher(teacher: ModelSettings, student: str, chat: ChatFormat) -> None:
    """A teacher scores the student's token ids, so both must have the same vocabulary."""
    try:
        if teacher.adapter:
            require_plain_lora(Path(teacher.adapter))
        theirs, own = load_tokenizer(teacher)[0].get_vocab(), chat.tokenizer.get_vocab()
    except InputError as error:
        raise InputError(f"distill.teacher: {str(error).removeprefix('model.name: ')}") from None
    if differing := theirs.items() ^ own.items():
        raise InputError(
            f"distill.teacher: {teacher.name} has another vocabulary than {student}, as in the "
            f"token {min(differing)[0]!r}. Name a model of the same family, or imitate this one with sft.teacher."
        )
