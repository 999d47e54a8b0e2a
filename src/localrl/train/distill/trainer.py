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
from localrl.files import staged
from localrl.harness.experience import Experience
from localrl.models.batch_limits import unless_out_of_memory
from localrl.models.packing import Segment, segments
from localrl.models.policy import Policy
from localrl.recipe.sft import DistillSettings
from localrl.runs.folder import RunFolder
from localrl.sampling.policy_sampler import PolicySampler
from localrl.train.distill.dataset import DistillDataset
from localrl.train.distill.teacher import Teacher
from localrl.train.optimizer import AdapterOptimizer

_MAX_GRAD_NORM = 1.0
_FEWEST_TOKENS = 128


class DistillTrainer:
    def __init__(
        self,
        student: Policy,
        teacher: Policy,
        lessons: DistillDataset,
        experience: Experience,
        settings: DistillSettings,
    ) -> None:
        self._student, self._lessons, self._experience, self._settings = student, lessons, experience, settings
        self._teacher = Teacher(teacher, student)
        self._stepper = AdapterOptimizer(student, _MAX_GRAD_NORM, "distill")

    def train(self, folder: RunFolder, chat: ChatFormat, validate: Callable[[], None]) -> None:
        """Continues from the newest whole checkpoint. Held-out KL is over the whole vocabulary.

        `validate` is called once training has ended, and may put other weights in the student.
        """
        settings, checkpoints = self._settings, folder.checkpoints("distill")
        done, checkpoint = checkpoints.resume()
        if checkpoint:
            self._student.load(checkpoint)
            self._stepper.load(checkpoint / "optimizer.pt")
        else:
            self._measure(folder, "kl_before")
        log = folder.log("distill", done)
        with console.progress("Distillation", settings.steps, done) as advance:
            for step in range(done + 1, settings.steps + 1):
                log.append(step, metrics := self._step(step))
                if step % settings.checkpoint_every == 0:
                    with checkpoints.saving(step) as scratch:
                        self._student.save(scratch)
                        self._stepper.save(scratch / "optimizer.pt")
                    checkpoints.prune()
                advance(1, f"KL {metrics['kl']:.3f}")
        self._measure(folder, "kl_after")
        if (kl := folder.summary()["distill"])["kl_after"] >= kl["kl_before"]:
            console.warn(
                "Held-out KL did not fall. Lower distill.learning_rate, or raise distill.top_k: "
                "a student that is unsure has most of its probability in the last bin, where the teacher says little."
            )
        validate()
        self._experience.publish(folder.experience("distill"))
        with staged(folder.adapter("distill")) as scratch:
            self._student.save(scratch)
            chat.tokenizer.save_pretrained(scratch)
        checkpoints.clear()

    def _step(self, step: int) -> dict[str, Any]:
        settings, started = self._settings, time.monotonic()
        sequences, rate = self._sample(step), settings.learning_rate * (1 - (step - 1) / settings.steps)
        sampled = time.monotonic()
        self._stepper.set_rate(rate)
        norm = None
        while norm is None:
            kl = self._kl(sequences, settings.top_k, self._stepper.scale())
            norm = self._stepper.step()
        tokens = sum(len(one.trained) for one in sequences)
        seconds = {"rollout": round(sampled - started, 2), "update": round(time.monotonic() - sampled, 2)}
        return {"kl": kl, "grad_norm": norm, "learning_rate": rate, "trained_tokens": tokens, "seconds": seconds}

    def _measure(self, folder: RunFolder, name: str) -> None:
        kl = self._kl(self._sample(None), self._teacher.vocabulary, None)
        with folder.editing_summary() as summary:
            summary.setdefault("distill", {})[name] = kl

    def _sample(self, step: int | None) -> list[Segment]:
        samples = self._lessons.sample(PolicySampler(self._student), self._experience, step)
        if not (sequences := [sequence for turns in samples for sequence in segments(turns)]):
            raise RunError("The student could reply to none of a step's tasks. Check model.max_length.")
        return sequences

    def _kl(self, sequences: list[Segment], top_k: int, scale: float | None) -> float:
        room = self._student.limits
        while (kl := unless_out_of_memory(partial(self._teacher.kl, sequences, top_k, scale))) is None:
            self._student.model.zero_grad()
            if room.tokens <= _FEWEST_TOKENS:
                raise RunError("The GPU is out of memory with both models. Use a smaller teacher, or model.max_length.")
            room.lower_tokens(room.tokens)
        return kl
