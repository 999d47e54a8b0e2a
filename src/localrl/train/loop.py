"""The training loop that GRPO and distillation share. SFT uses TRL's."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.files import staged
from localrl.harness.experience import Experience
from localrl.models.policy import Policy
from localrl.runs.folder import RunFolder
from localrl.train.optimizer import STATE_BYTES, AdapterOptimizer

_LARGE_BYTES = 10**8
_SECONDS_BETWEEN_LARGE = 15 * 60


class CheckpointSchedule:
    """Says when a checkpoint is due: `every` so many steps, or by default every `usual` steps.

    By default, large checkpoints go by the clock. At each step, an 8B model's would write over 100 GB in a night, and
    a mounted Google Drive counts the deleted ones against its quota.
    """

    def __init__(self, policy: Policy, every: int | None, usual: int) -> None:
        weights = sum(parameter.numel() for parameter in policy.parameters().values())
        is_large = weights * (4 + STATE_BYTES[policy.settings.optimizer]) > _LARGE_BYTES
        self._every = every or (None if is_large else usual)
        self._last = monotonic()

    def is_due(self, step: int, needed: bool = False) -> bool:
        """Ask once after each step. `needed` is for a checkpoint that is saved for another reason."""
        due = step % self._every == 0 if self._every else monotonic() - self._last >= _SECONDS_BETWEEN_LARGE
        if due or needed:
            self._last = monotonic()
        return due or needed


class CheckpointLoop:
    """Runs a stage's steps from its newest whole checkpoint, and saves the adapter and the optimizer as it goes.

    `save_state` and `load_state` are given a checkpoint's folder, for whatever else the stage needs to resume.
    """

    def __init__(
        self,
        folder: RunFolder,
        stage: str,
        optimizer: AdapterOptimizer,
        save_state: Callable[[Path], None] = lambda path: None,
        load_state: Callable[[Path], None] = lambda path: None,
    ) -> None:
        self._folder, self._stage, self._optimizer = folder, stage, optimizer
        self._save_state, self._load_state = save_state, load_state
        self.checkpoints = folder.checkpoints(stage)
        self.step, _ = self.checkpoints.resume()
        """The number of steps that are done. If it is not 0, call `load` before `run`."""
        self.log = folder.log(stage, self.step)

    def run(
        self,
        title: str,
        steps: int,
        train_step: Callable[[int], str],
        saves_at: Callable[[int], bool],
        after_step: Callable[[int], None],
        goes_on: Callable[[int], bool] = lambda done: True,
    ) -> None:
        """`train_step` returns a status for the progress bar. `after_step` is called once the checkpoint is safe."""
        with console.progress(title, steps, self.step) as advance:
            while self.step < steps and goes_on(self.step):
                self.step += 1
                status = train_step(self.step)
                if saves_at(self.step):
                    self.save()
                after_step(self.step)
                advance(1, status)

    def save(self) -> None:
        with self.checkpoints.saving(self.step) as partial:
            self._optimizer.policy.save(partial)
            self._optimizer.save(partial / "optimizer.pt")
            self._save_state(partial)

    def load(self, step: int) -> None:
        """A checkpoint that was made from a finished adapter has no optimizer."""
        self._load_state(path := self.checkpoints.path(step))
        self._optimizer.policy.load(path)
        if (state := path / "optimizer.pt").is_file():
            self._optimizer.load(state)

    def publish(self, experience: Experience, chat: ChatFormat) -> None:
        """Writes the stage's result. The adapter comes last, as it marks the stage as finished."""
        experience.publish(self._folder.experience(self._stage))
        with staged(self._folder.adapter(self._stage)) as partial:
            self._optimizer.policy.save(partial)
            chat.tokenizer.save_pretrained(partial)
