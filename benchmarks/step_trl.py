"""One step of TRL's GRPOTrainer, on the episodes' own loop, through its `rollout_func`."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import datasets
import torch
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.step_meter import Meter, sequences
from localrl.models.policy import Policy
from localrl.records import Episode
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.task_order import grpo_jobs
from localrl.runtime.loading import Runtime
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class TrlSampler(Sampler):
    """A sampler that makes one batched call of the trainer's generation for each turn."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        replies, logprobs = self._trainer._generate_single_turn([prompt.ids for prompt in prompts], None, {})
        return [Sample(ids, logprobs[index] if logprobs else []) for index, ids in enumerate(replies)]


class StepTimer(TrainerCallback):  # type: ignore[misc]
    """Times the trainer's step, without its setting up."""

    def __init__(self, meter: Meter, timing: ExitStack) -> None:
        self._meter = meter
        self._timing = timing

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._meter.start()
        self._timing.enter_context(self._meter.phase("update"))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._timing.close()


def trl_step(runtime: Runtime, step: int, options: dict[str, Any]) -> dict[str, Any]:
    recipe, settings, engine = runtime.recipe, runtime.recipe.grpo, runtime.engine
    assert settings and engine
    policy = Policy(recipe.model.model_copy(update={"gradient_checkpointing": False}), recipe.seed)
    weights, size = policy.weights(), settings.tasks_per_step * settings.group_size
    meter, episodes = Meter(policy.model), list[Episode]()

    def roll_out(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        agent = ModelAgent(
            TrlSampler(trainer), runtime.chat, recipe.agent, recipe.model.max_length, settings.temperature
        )
        with meter.phase("rollout"):
            episodes.extend(
                engine.play(grpo_jobs(engine.spec.env, settings, recipe.seed, step), agent, runtime.experience)
            )
        rows = [_flattened(episode) for episode in episodes]
        batch: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        return batch if trainer.use_vllm else batch | {"logprobs": None}

    on_gpu = policy.device.type == "cuda"
    vllm: dict[str, Any] = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": recipe.model.max_length}
    options = (
        {"per_device_train_batch_size": math.gcd(size, 8)} | (vllm if on_gpu and find_spec("vllm") else {}) | options
    )
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=not on_gpu,
            bf16=policy.dtype == torch.bfloat16,
            fp16=policy.dtype == torch.float16,
            seed=step,
            max_steps=1,
            num_generations=settings.group_size,
            gradient_accumulation_steps=size // options["per_device_train_batch_size"],
            max_completion_length=recipe.agent.max_reply_tokens,
            temperature=settings.temperature,
            scale_rewards="none",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{"gradient_checkpointing": recipe.model.gradient_checkpointing} | options,
        )
        prompts = datasets.Dataset.from_dict({"prompt": ["task"] * settings.tasks_per_step})
        trainer = GRPOTrainer(
            policy.model, _never_flat, config, prompts, processing_class=runtime.chat.tokenizer, rollout_func=roll_out
        )
        policy.set_weights(weights)  # TRL has cast them to bfloat16, which is slower here and not our precision.
        policy.model(input_ids=torch.ones(1, 64, dtype=torch.long, device=policy.device)).logits.sum().backward()
        policy.model.zero_grad()
        limit, trainer.generation_config.max_new_tokens = trainer.generation_config.max_new_tokens, 2
        trainer._generate_single_turn([list(range(10, 20))], None, {})
        trainer.generation_config.max_new_tokens = limit
        with ExitStack() as timing:
            trainer.add_callback(StepTimer(meter, timing))
            trainer.train()
    return meter.result(episodes, meter.seconds["update"])


def _never_flat(completions: list[Any], **_: Any) -> list[float]:
    return [float(index) for index in range(len(completions))]


def _flattened(episode: Episode) -> dict[str, list[Any]]:
    """TRL trains one sequence for an episode, with the environment's tokens masked."""
    turns = list(episode.tokens())
    wholes, start = list(sequences(turns)), len(turns[0].added)
    mask, logprobs = [0] * len(wholes[-1]), [0.0] * len(wholes[-1])
    for turn, ids in zip(turns, wholes, strict=True):
        places = range(len(ids) - len(turn.reply), min(len(ids), len(mask)))
        for place, logprob in zip(places, turn.logprobs or [0.0] * len(places), strict=False):
            mask[place], logprobs[place] = 1, logprob
    whole = wholes[-1]
    return {
        "prompt_ids": whole[:start],
        "completion_ids": whole[start:],
        "env_mask": mask[start:],
        "logprobs": logprobs[start:],
    }
