"""What an export is made from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from localrl.chat.format import ChatFormat
from localrl.data.conversations import Conversation
from localrl.evaluation.scores import evaluate
from localrl.export.check.probes import ProbePrompt, Probes
from localrl.files import digest, fingerprint
from localrl.harness.experience import Experience
from localrl.models.adapted import AdaptedModel
from localrl.models.source import ADAPTER_WEIGHTS, base_identity
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.export import ExportSettings
from localrl.recipe.schema import Recipe
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent
from localrl.sampling.protocol import Sampler


@dataclass
class ExportSource:
    """A trained adapter, with the recipe, prompts and scores that its builds are made and checked from."""

    recipe: Recipe
    """Its `model.adapter` is the adapter to export."""
    chat: ChatFormat
    conversations: Callable[[], Iterable[Conversation]]
    """What the model was trained on or played, to check builds with. It may give none."""
    reference: Path | None = None
    """Where its run saved the trained model's log-probs."""
    prompts_from: list[str] = field(default_factory=list)
    """Digests of files that the user gave to check with, in place of the run's prompts."""
    engine: RolloutEngine | None = None
    experience: Experience = field(default_factory=Experience)
    stage: str = "start"
    scores: dict[str, Any] = field(default_factory=dict)
    """By model, as in a summary's `eval`."""
    recipe_name: str | None = None
    """The run or the recipe that has its environment, as the user would name it."""
    thinks: bool = False
    """True where its template allows thinking, and nothing says whether it was trained with it."""

    def offers_thinking(self, probes: Probes) -> bool:
        """A model that plays tasks is exported in the mode that it played them in."""
        in_data = not self.engine and any(thinking for _, _, thinking in probes.questions)
        return self.thinks or self.chat.thinking or in_data

    def prompts(self, probes: Probes) -> list[ProbePrompt]:
        """Those that a build must render as training did."""
        return [prompt for prompt in probes.prompts(self.chat) if self.offers_thinking(probes) or not prompt.thinking]

    @property
    def system(self) -> str:
        return self.engine.spec.system if self.engine else ""

    @property
    def plays(self) -> bool:
        return bool(self.engine and self.settings.play)

    @property
    def settings(self) -> ExportSettings:
        return self.recipe.export or ExportSettings()

    @property
    def max_length(self) -> int:
        return self.recipe.model.max_length

    @property
    def temperature(self) -> float:
        return self.recipe.eval.temperature if self.recipe.eval else 0.0

    @cached_property
    def identity(self) -> str:
        """Changes when the adapter or its template does."""
        folder = Path(str(self.recipe.model.adapter))
        files = [digest(folder / name) for name in (ADAPTER_WEIGHTS, "adapter_config.json")]
        return fingerprint(files, self.chat.tokenizer.chat_template)

    @cached_property
    def adapted(self) -> AdaptedModel:
        return AdaptedModel(self.recipe.model)

    @cached_property
    def base(self) -> str:
        return base_identity(self.recipe.model)

    def agent(self, sampler: Sampler, chat: ChatFormat) -> ModelAgent:
        return ModelAgent(sampler, chat, self.recipe.agent, self.max_length, self.temperature)

    def play(self, name: str, agent: Agent, one_at_a_time: bool = False) -> dict[str, Any]:
        """A build's score on the first evaluation tasks, beside the trained model's where the run covered them."""
        recipe, engine = self.recipe, self.engine
        assert engine
        scored = self.scores.get(self.stage, {})
        split = scored.get("split") or ("seen" if engine.spec.env.tasks("seen") else "unseen")
        settings = (recipe.eval or EvalSettings()).model_copy(update={"tasks": {split: self.settings.play}})
        engine = engine.one_at_a_time() if one_at_a_time else engine
        score, _ = evaluate(name, engine, agent, self.experience, settings, recipe.seed)
        outcomes = score["splits"][split]["outcomes"]
        trained = scored["splits"][split]["outcomes"][: len(outcomes)] if scored else ""
        helped = any(scored.get("harness", {}).get(name) for name in ("verify", "attempts"))  # A build plays alone.
        comparable = len(trained) == len(outcomes) and "-" not in trained + outcomes and not helped
        figures = {
            key: score[key] for key in ("split", "episodes", "success", "interval", "harness_calls", "tool_calls")
        }
        trained_success = trained.count("1") / len(trained) if comparable else None
        return figures | {"outcomes": outcomes, "trained_success": trained_success}
