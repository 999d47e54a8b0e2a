"""A dataset of prompts, each answered in one reply."""

from collections.abc import Callable, Sequence
from functools import partial

from localrl.envs.own.answer_key import AnswerKey, form_to_tell, take_solutions_as_answers, told
from localrl.envs.own.grading import Grader, Grading, by_function
from localrl.envs.own.prompting import TaskRows, messages_of, prompted_task
from localrl.envs.protocol import Environment, EnvSession, ParsedObservation, StepResult, Verdict
from localrl.envs.task_rows import Splits
from localrl.recipe.environments import McpSettings, PromptsSettings
from localrl.records import Action, Episode, Task, Tool


class PromptsEnv(Environment):
    """The environment of `env.name=prompts`: each row is a task, and the final reply is graded."""

    instructions = ""
    tools: Sequence[Tool] = ()
    final_answer = True
    is_instant = True

    def __init__(
        self, settings: PromptsSettings | McpSettings, rubric: Grader | None = None, runs_tools: bool = False
    ) -> None:
        rows = TaskRows(settings, runs_tools)
        if not rubric and not settings.verdict:
            take_solutions_as_answers(rows)
        tasks, unseen = rows.tasks(partial(prompted_task, needs_prompt=True))
        self.max_steps = settings.max_steps
        self._splits = Splits(tasks, unseen, settings)
        self._grading = Grading(settings.verdict or "answer", settings.pass_score)
        self._grader: Grader | None = rubric
        system, self._form = settings.system if isinstance(settings, PromptsSettings) else "", ""
        if settings.file and settings.verdict:
            self._grader = by_function(settings.file, settings.verdict, tasks, has_world=False)
        elif not rubric and (key := AnswerKey(rows)):
            self._grader = key.grade
            self._form = form_to_tell(settings.answer_form, system, tasks + unseen)
        self.instructions = "\n".join(filter(None, (system, self._form)))
        self.has_verdict = self._grader is not None

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> EnvSession:
        return _Question(task, self._verdict, self._form)

    @staticmethod
    def perceive(observation: str) -> ParsedObservation:
        return ParsedObservation(goal=observation)

    def close(self) -> None:
        self._grading.show_a_loss()

    def _verdict(self, episode: Episode) -> Verdict | None:
        return self._grading.verdict(episode, self._grader) if self._grader else None


class _Question(EnvSession):
    def __init__(self, task: Task, verdict: Callable[[Episode], Verdict | None], form: str) -> None:
        *history, last = messages_of(task.row["prompt"])
        self.history = told(history, form)
        self.opening = last["content"]
        self._verdict = verdict

    def step(self, action: Action) -> StepResult:
        raise AssertionError("It offers no tools.")

    def finish(self, episode: Episode) -> Verdict | None:
        return self._verdict(episode)
