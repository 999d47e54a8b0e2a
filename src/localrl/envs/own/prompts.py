"""A data set of prompts, each answered in one reply."""

from functools import partial
from random import Random

from localrl.envs.own.grading import Grader, by_answer, by_function
from localrl.envs.own.prompting import messages_of, prompted_task
from localrl.envs.protocol import Environment, Expert, Game, Outcome, Percept, Verdict
from localrl.envs.task_rows import Splits, read_tasks
from localrl.recipe.environments import PromptsSettings
from localrl.records import Action, Episode, Task


class Prompts(Environment):
    instructions = ""
    tools = ()
    final_answer = True
    is_instant = True

    def __init__(self, settings: PromptsSettings) -> None:
        make = partial(prompted_task, needs_prompt=True)
        tasks = read_tasks(settings.tasks, "env.tasks", make)
        unseen = read_tasks(settings.unseen_tasks, "env.unseen_tasks", make) if settings.unseen_tasks else []
        self.max_steps = settings.max_steps
        self._splits = Splits(tasks, unseen, settings)
        self._pass_score = settings.pass_score
        self._grader: Grader | None
        if settings.file and settings.verdict:
            self._grader = by_function(settings.file, settings.verdict, tasks, has_world=False)
        else:
            self._grader = by_answer(tasks + unseen)
        self.has_verdict = self._grader is not None

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> Game:
        return _Question(task, self._grader, self._pass_score)

    @staticmethod
    def perceive(observation: str) -> Percept:
        return Percept(goal=observation)

    def expert(self, episode: Episode, rng: Random) -> Expert:
        raise AssertionError("A recipe with prompts has no scripted expert.")


class _Question(Game):
    def __init__(self, task: Task, grader: Grader | None, pass_score: float) -> None:
        *self.history, last = messages_of(task.row["prompt"])
        self.opening = last["content"]
        self._grader = grader
        self._pass_score = pass_score

    def step(self, action: Action) -> Outcome:
        raise AssertionError("It offers no tools.")

    def finish(self, episode: Episode) -> Verdict | None:
        if self._grader is None:
            return None
        score = self._grader(episode)
        return Verdict(score >= self._pass_score, score)
