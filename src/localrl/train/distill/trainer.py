"""On-policy distillation: the student replies, and moves toward what a fixed teacher expects at the same tokens.

TRL's trainer does not fit. It has no loss over the top tokens, and renders and samples by itself, outside the harness.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.errors import RunError
from localrl.harness.experience import Experience
from localrl.models.batch_limits import unless_out_of_memory
from localrl.models.packing import Segment, segments
from localrl.models.policy import Policy
from localrl.recipe.sft import DistillSettings
from localrl.runs.folder import RunFolder
from localrl.train.distill.dataset import DistillDataset
from localrl.train.distill.teacher import Teacher
from localrl.train.loop import CheckpointLoop, CheckpointSchedule
from localrl.train.optimizer import AdapterOptimizer

_MAX_GRAD_NORM = 1.0
_FEWEST_TOKENS = 128


class DistillTrainer:
    """Trains a student's adapter to lower its KL from a teacher, on replies that the student samples."""

    def __init__(
        self,
        student: Policy,
        teacher: Policy,
        dataset: DistillDataset,
        experience: Experience,
        settings: DistillSettings,
    ) -> None:
        self._student, self._dataset, self._experience, self._settings = student, dataset, experience, settings
        self._teacher = Teacher(teacher, student)
        self._optimizer = AdapterOptimizer(student, _MAX_GRAD_NORM, "distill")

    def train(self, folder: RunFolder, chat: ChatFormat, validate: Callable[[], None]) -> None:
        """Continues from the newest whole checkpoint. Held-out KL is over the whole vocabulary.

        `validate` is called once training has ended, and may put other weights in the student.
        """
        settings, loop = self._settings, CheckpointLoop(folder, "distill", self._optimizer)
        if loop.step:
            loop.load(loop.step)
        else:
            self._measure(folder, "kl_before")

        def train_step(step: int) -> str:
            loop.log.append(step, metrics := self._step(step))
            return f"KL {metrics['kl']:.3f}"

        loop.run(
            "Distillation",
            settings.steps,
            train_step,
            saves_at=CheckpointSchedule(self._student, settings.checkpoint_every, usual=5).is_due,
            after_step=lambda step: loop.checkpoints.prune(),
        )
        if (kl := self._measure(folder, "kl_after"))["kl_after"] >= kl["kl_before"]:
            console.warn(
                "Held-out KL did not fall. Lower distill.learning_rate, or raise distill.top_k: "
                "a student that is unsure has most of its probability in the last bin, where the teacher says little."
            )
        validate()
        loop.publish(self._experience, chat)
        loop.checkpoints.clear()

    def _step(self, step: int) -> dict[str, Any]:
        settings, started = self._settings, time.monotonic()
        sequences, rate = self._sample(step), settings.learning_rate * (1 - (step - 1) / settings.steps)
        sampled = time.monotonic()
        self._optimizer.set_rate(rate)
        norm = None
        while norm is None:
            kl = self._kl(sequences, settings.top_k, self._optimizer.scale())
            norm = self._optimizer.step()
        tokens = sum(len(one.trained) for one in sequences)
        seconds = {"rollout": round(sampled - started, 2), "update": round(time.monotonic() - sampled, 2)}
        return {"kl": kl, "grad_norm": norm, "learning_rate": rate, "trained_tokens": tokens, "seconds": seconds}

    def _measure(self, folder: RunFolder, name: str) -> dict[str, float]:
        kl = self._kl(self._sample(None), self._teacher.vocabulary, None)
        with folder.editing_summary() as summary:
            summary.distill = (summary.distill or {}) | {name: kl}
        return summary.distill

    def _sample(self, step: int | None) -> list[Segment]:
        samples = self._dataset.sample(self._student, self._experience, step)
        if not (sequences := [sequence for turns in samples for sequence in segments(turns)]):
            raise RunError("The student could reply to none of a step's tasks. Check model.max_length.")
        return sequences

    def _kl(self, sequences: list[Segment], top_k: int, scale: float | None) -> float:
        limits = self._student.limits
        while (kl := unless_out_of_memory(partial(self._teacher.kl, sequences, top_k, scale))) is None:
            self._student.model.zero_grad()
            if limits.tokens <= _FEWEST_TOKENS:
                raise RunError("The GPU is out of memory with both models. Use a smaller teacher, or model.max_length.")
            limits.lower_tokens(limits.tokens)
        return kl
