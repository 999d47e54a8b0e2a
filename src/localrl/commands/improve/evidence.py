"""The tasks on which rounds allocate and promote. They are never the held-out ones, whose scores are reported."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from localrl import console
from localrl.envs.protocol import Environment
from localrl.errors import InputError
from localrl.evaluation.scores import mention_trouble
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Task, derive_seed
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.search.attempts import attempt
from localrl.runtime.workbench import Workbench

_MOST_TRAINING_TASKS = 128


def evidence_tasks(env: Environment) -> tuple[str, list[Task]]:
    """The name of their split, and the tasks."""
    if tasks := env.tasks("validation"):
        return "validation", tasks
    if not (tasks := list(dict.fromkeys(env.tasks("train")))[:_MOST_TRAINING_TASKS]):
        raise InputError(
            "improve compares models on tasks that it does not report, and all are held out. Lower env.held_out."
        )
    console.say(f"No task is set aside for validation, so rounds allocate and promote on {len(tasks)} training tasks.")
    return "train", tasks


def play_evidence(recipe: Recipe, tasks: Sequence[Task]) -> list[Episode]:
    """The recipe's model plays as it does in evaluation. Every model gets the same seeds."""
    assert recipe.eval
    jobs = [EpisodeJob(task, derive_seed(recipe.seed, "promotion", task.id)) for task in tasks]
    with closing(Workbench(recipe)) as bench:
        experience = bench.experience.with_entries(()) if recipe.eval.empty_experience else bench.experience
        engine, adapter = bench.evaluator(recipe.harness), Path(recipe.model.adapter) if recipe.model.adapter else None
        with (
            bench.eval_model("start", adapter).playing() as agent,
            console.progress("Validating", len(jobs), at_once=recipe.agent.parallel) as advance,
        ):
            episodes = attempt(engine, jobs, agent, experience, lambda episode: advance(1, ""))
    mention_trouble(episodes)
    return episodes
