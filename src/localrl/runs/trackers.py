"""Copies a run's figures to TensorBoard and to Weights & Biases. `metrics.jsonl` stays the record."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import InputError
from localrl.files import read_json, write_json
from localrl.recipe.schema import TrackerSettings
from localrl.records import flattened

FORMAT = 1
Figures = dict[str, float]
_DISCREET: dict[str, Any] = {
    "console": "off",
    "quiet": True,
    "save_code": False,
    "host": "localrl",
    "x_disable_machine_info": True,
}


def require_trackers(settings: TrackerSettings) -> None:
    for name, wanted in settings:
        if wanted and find_spec(name) is None:
            raise InputError(f"trackers.{name} needs the {name} extra. In localrl's folder: pip install '.[{name}]'")


class Trackers:
    """A run's experiment trackers. One that cannot start stops the run, and one that fails later is dropped."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._open: dict[str, _TensorBoard | _Wandb] = {}

    @contextmanager
    def opened(self, settings: TrackerSettings) -> Iterator[None]:
        if settings.wandb:
            self._open["Weights & Biases"] = _Wandb(self._run, settings.wandb)
        if settings.tensorboard:
            self._open["TensorBoard"] = _TensorBoard(self._run / "tensorboard")
        failed = True
        try:
            yield
            failed = False
        finally:
            self._each(lambda tracker: tracker.close(failed))
            self._open.clear()

    def send(self, stage: str, step: int, values: dict[str, Any]) -> None:
        flat = flattened({stage: values}, "/")
        figures = {name: float(value) for name, value in flat.items() if isinstance(value, int | float)}
        self._each(lambda tracker: tracker.write(stage, step, figures))

    def _each(self, action: Callable[["_TensorBoard | _Wandb"], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                console.warn(f"{name} failed, and is sent nothing more. The run's own files are whole. {error!r}")
                del self._open[name]


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}

    def write(self, stage: str, step: int, figures: Figures) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if stage not in self._writers:  # Purging hides the steps that a resumed stage does again.
            self._writers[stage] = SummaryWriter(str(self._folder / stage), purge_step=step)
        for name, value in figures.items():
            self._writers[stage].add_scalar(name, value, step)
        self._writers[stage].flush()

    def close(self, failed: bool) -> None:
        for writer in self._writers.values():
            writer.close()


class _Wandb:
    """It is sent no code, console output, settings or description of the machine."""

    def __init__(self, run: Path, project: str) -> None:
        import wandb

        if not (saved := run / "wandb.json").is_file():  # With the same id, a resumed run goes on in its charts.
            write_json(saved, FORMAT, {"id": secrets.token_hex(8)})
        try:
            self._run = wandb.init(
                project=project,
                name=run.resolve().name,
                id=read_json(saved, FORMAT)["id"],
                resume="allow",
                dir=run,
                reinit="create_new",
                settings=wandb.Settings(**_DISCREET),
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"trackers.wandb: {error}\nCheck the project's name and `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._stages: set[str] = set()

    def write(self, stage: str, step: int, figures: Figures) -> None:
        if stage not in self._stages:  # Each stage counts its own steps, and W&B's own counter can only rise.
            self._stages.add(stage)
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        self._run.log(figures | {f"{stage}/step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
