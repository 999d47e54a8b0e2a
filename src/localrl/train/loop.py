"""The training loop that GRPO and distillation share. SFT uses TRL's."""

from collections.abc import Callable
from pathlib import Path

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.files import staged
from localrl.harness.experience import Experience
from localrl.runs.folder import RunFolder
from localrl.train.optimizer import AdapterOptimizer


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
