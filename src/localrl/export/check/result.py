"""What the check learns of one build, and the limits that decide whether it passes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from localrl.chat.format import ChatFormat
from localrl.export.check.probes import ProbePrompt
from localrl.export.check.reference import Fidelity

MIN_STOPPING = 0.9
_NOTHING_LEARNED = 1e-7


@dataclass
class CheckResult:
    """What the check found in one build."""

    runtime: str | None = None
    """What ran the build. None means that nothing did, so that it is unchecked."""
    fidelity: Fidelity | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    play: dict[str, Any] | None = None

    @property
    def ok(self) -> bool | None:
        return False if self.problems else True if self.runtime else None

    def judge(self, fidelity: Fidelity, kl_base: float, max_kl_share: float) -> None:
        if not math.isfinite(fidelity.kl):
            self.problems.append("Its logits are not finite.")
            return
        self.fidelity = fidelity
        if max_kl_share == math.inf:
            self.notes.append("Its KL was not held to the limit.")
        elif kl_base < _NOTHING_LEARNED:
            self.problems.append("The adapter changes nothing on the check's prompts, so this is the base model.")
        elif fidelity.kl > max_kl_share * kl_base:
            self.problems.append(
                f"Its KL from the trained model is {fidelity.kl:.3g}, "
                f"over {max_kl_share:g} of the base's {kl_base:.3g}. "
                "Either it lacks the adapter, or training changed the model less than this build's quantization does."
            )
        if fidelity.stopping is not None and fidelity.stopping < MIN_STOPPING:
            self.problems.append(
                f"It stops at only {fidelity.stopping:.0%} of the places where the trained model does."
            )

    def compare_prompts(self, prompts: Iterable[ProbePrompt], chat: ChatFormat, encode: Callable[[str], Any]) -> None:
        """`chat` and `encode` are the build's own."""
        for prompt in prompts:
            if (text := chat.render(prompt.messages, prompt.tools, prompt.thinking, prompt=True)) != prompt.text:
                self.problems.append(
                    f"Its chat template is not the one it was trained with. {contrast(prompt.text, text)}"
                )
                return
            if (ids := encode(text)) != prompt.ids:
                self.problems.append(f"Its token ids are not those it was trained on. {contrast(prompt.ids, ids, 4)}")
                return


def contrast(trained: Any, built: Any, reach: int = 30) -> str:
    """Shows where two texts or lists first differ."""
    shared = min(len(trained), len(built))
    first = next((index for index in range(shared) if trained[index] != built[index]), shared)
    around = slice(max(first - reach, 0), first + reach)
    return f"Training has {trained[around]!r} where it has {built[around]!r}."
