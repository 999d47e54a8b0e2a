"""Supervised fine-tuning with TRL's SFTTrainer, on tokens and labels of our making."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import datasets
import torch
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from localrl import console
from localrl.data.curriculum import in_stages, stages
from localrl.data.examples import Example
from localrl.data.spool import Spool
from localrl.errors import RunError
from localrl.files import remove, staged
from localrl.models.base_weights import require_own_base
from localrl.models.devices import overflow_advice
from localrl.models.fused_lora import fused_layers
from localrl.models.logprobs import model_inputs
from localrl.models.packing import Segment, pack, segments
from localrl.models.policy import Policy
from localrl.recipe.sft import CurriculumSettings, FitSettings
from localrl.runs.checkpoints import Checkpoints
from localrl.runs.folder import RunFolder
from localrl.runs.logs import MetricsLog
from localrl.train.loop import CheckpointSchedule
from localrl.train.optimizer import TRAINER_NAMES

IGNORED = -100
_TITLES = {"sft": "SFT", "verifier": "Training the verifier"}
_SHORTEST_WARMED_RUN = 20
"""A warm-up's first step has a rate of 0, which would waste much of a shorter run."""


def train_sft(
    policy: Policy,
    tokenizer: Any,
    examples: Sequence[Example] | Spool[Example],
    settings: FitSettings,
    seed: int,
    folder: RunFolder,
    stage: Literal["sft", "verifier"] = "sft",
    curriculum: CurriculumSettings | None = None,
    validate: Callable[[], None] = lambda: None,
) -> None:
    """Continues from the newest whole checkpoint, and leaves the adapter in the run folder.

    `validate` is called once training has ended, and may put other weights in the policy.
    """
    checkpoints = folder.checkpoints(stage)
    done, checkpoint = checkpoints.resume()
    if checkpoint:
        require_own_base(checkpoint, policy.settings.name, policy.base)
    remove(unfinished := checkpoints.folder / ".unfinished")
    rows = Spool(row for example in examples for row in _rows(segments(example), policy))
    steps = math.ceil(settings.epochs * math.ceil(len(rows) / (settings.batch_size * settings.accumulation)))
    steps = min(steps, settings.max_steps or steps)
    arguments = _arguments(policy, settings, steps, seed, unfinished)
    order: Sequence[int] = range(len(rows))
    if curriculum:
        demands = [example.demand for example in examples for _ in _rows(segments(example), policy)]
        batch = settings.batch_size * settings.accumulation
        count = max(min(steps * batch, math.ceil(settings.epochs * len(rows))), (steps - 1) * batch + 1)
        order = in_stages(stages(demands, curriculum.reserve, seed), count, seed)
        arguments.train_sampling_strategy = "sequential"
    weights = policy.weights()
    trainer = SFTTrainer(
        model=policy.model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"row": order}),
        data_collator=lambda batch: collate([s for item in batch for s in rows[item["row"]]], policy.shares_prefixes),
        processing_class=tokenizer,
    )
    policy.set_weights(weights)  # SFTTrainer has cast the adapter to bfloat16, in which small updates round to nothing.
    policy.model.get_base_model().model_tags = None  # TRL's would reach later model cards, unless the run resumes.
    trainer.remove_callback(PrinterCallback)
    with console.progress(_TITLES[stage], steps, done) as advance, policy.training(), fused_layers(policy):
        schedule = CheckpointSchedule(policy, settings.checkpoint_every, usual=25)
        trainer.add_callback(_Recorder(policy, stage, schedule, checkpoints, folder.log(stage, done), advance))
        if checkpoint and done == steps:  # The trainer would take one more step.
            policy.load(checkpoint)
        else:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    policy.model.zero_grad()
    validate()
    with staged(folder.adapter(stage)) as partial:
        policy.save(partial)
        tokenizer.save_pretrained(partial)
    checkpoints.clear()


def largest_batch(policy: Policy, examples: Iterable[Example], settings: FitSettings) -> list[int]:
    """The lengths of sequences that take as much memory as any batch can."""
    rows = (row for example in examples for row in _rows(segments(example), policy))
    packs = (next(pack(row, sys.maxsize, policy.shares_prefixes, one_target_each=True)) for row in rows)
    return sorted(packed.ids.size + 1 for packed in packs)[-settings.batch_size :]


def collate(sequences: Sequence[Segment], share: bool) -> dict[str, torch.Tensor]:
    """One batch, with a label only where the next token is the assistant's."""
    (packed,) = pack(sequences, sys.maxsize, share, one_target_each=True)
    labels = torch.full(packed.ids.shape, IGNORED)
    labels.view(-1)[torch.as_tensor(packed.sources)] = torch.as_tensor(packed.targets)
    # In a tree, a token's successor need not be its neighbour, so the loss reads `shift_labels`.
    # The trainer also wants `labels`, but only to see that there is a loss.
    return {**model_inputs(packed, torch.device("cpu")), "shift_labels": labels, "labels": labels}


def _rows(sequences: list[Segment], policy: Policy) -> list[list[Segment]]:
    """A conversation is one row of the data set, unless its turns add up to more than `model.max_length`."""
    packs = pack(sequences, policy.settings.max_length, policy.shares_prefixes, one_target_each=True)
    return [[sequences[index] for index in packed.members] for packed in packs]


def _arguments(policy: Policy, settings: FitSettings, steps: int, seed: int, output: Path) -> Any:
    arguments = SFTConfig(
        output_dir=str(output),
        seed=seed,
        max_steps=steps,
        optim=TRAINER_NAMES[policy.settings.optimizer],
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.accumulation,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        warmup_steps=0.05 if steps >= _SHORTEST_WARMED_RUN else 0,
        adam_beta2=0.95,  # The default remembers the first, large gradients for longer than a short run lasts.
        use_cpu=policy.device.type == "cpu",
        bf16=policy.dtype == torch.bfloat16,
        fp16=policy.dtype == torch.float16,
        gradient_checkpointing=policy.settings.gradient_checkpointing,
        loss_type="chunked_nll",
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_steps=steps,  # The recorder asks for the others.
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With several GPUs in view, the trainer would use DataParallel.
    return arguments


@dataclass(eq=False)
class _Recorder(TrainerCallback):
    """Logs each step, and moves each checkpoint into place once the trainer has written all of it."""

    policy: Policy
    stage: str
    schedule: CheckpointSchedule
    checkpoints: Checkpoints
    log: MetricsLog
    advance: Callable[[int, str], None]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = self.schedule.is_due(state.global_step, needed=control.should_save)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]):
            raise RunError(f"The loss is not finite. {overflow_advice(self.stage, self.policy.dtype)}")
        names = ("loss", "learning_rate", "grad_norm", "mean_token_accuracy")
        self.log.append(state.global_step, {name: logs[name] for name in names if math.isfinite(logs[name])})
        self.advance(1, f"loss {logs['loss']:.3f}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.policy.mark(written := Path(args.output_dir, f"checkpoint-{state.global_step}"))
        self.checkpoints.take(written, state.global_step)
        self.checkpoints.prune()
