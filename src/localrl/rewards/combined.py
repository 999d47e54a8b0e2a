"""A recipe's rewards, together."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from localrl.envs.protocol import NO_VERDICT, Environment, require_tools
from localrl.errors import InputError
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Episode, Group
from localrl.rewards.judge import Judge
from localrl.rewards.terms import Term

PROTECTION = "protect_wins"
VETO = "veto"
CRASH = "grader_crash"
WIN_MARGIN = 0.1


class Rewards:
    """Scores groups of episodes with all of a recipe's reward functions, the judge's veto and win protection."""

    def __init__(self, settings: GrpoSettings, env: Environment | None = None) -> None:
        """With `env`, it checks that the tasks have what the functions ask for."""
        for name, setting in ((PROTECTION, PROTECTION), (VETO, "judge")):
            if name in settings.rewards:
                raise InputError(f"'{name}' is not a reward. Did you mean 'grpo.{setting}'?")
        self.terms = [Term(name, term, not env or env.has_verdict) for name, term in settings.rewards.items()]
        self.state: dict[str, dict[str, Any]] = {term.name: {} for term in self.terms}
        self._settings = settings
        if env:
            self._require_support(env)

    def score(
        self, groups: Sequence[Group], step: int, judge: Judge | None = None, steps: int | None = None
    ) -> list[Group]:
        """Fills in each episode's `rewards`, and returns the groups less the episodes that do not count.

        What a veto, the protection or a crash of the grader takes away is a term like the others. A flagged episode
        has no term. As in TRL, one to which no reward applies is left out.
        """
        episodes = [episode for group in groups for episode in group if episode.is_counted]
        for turn in (turn for episode in episodes for turn in episode.turns):
            turn.reward = 0.0
        grades = []
        for term in self.terms if episodes else ():
            values = self._values(term, episodes, step, steps or self._settings.steps)
            grades += [values] if term.may_grade or None in values else []
            for episode, value in zip(episodes, values, strict=True):
                episode.rewards[term.name] = 0.0 if value is None else value
        for episode, *own in zip(episodes, *grades, strict=True):
            if set(own) == {None} and not episode.broke_grader:
                episode.ending, episode.error = "failed", "Each of its rewards was None."
        if judge:
            judge.review([episode for episode in episodes if episode.won])
            for episode in episodes:
                episode.rewards[VETO] = -max(episode.reward, 0) if episode.ending == "vetoed" else 0.0
        counted = [[episode for episode in group if episode.is_counted] for group in groups]
        for group in counted if self._settings.protect_wins else ():
            totals = protected(
                [episode.reward for episode in group],
                [episode.won for episode in group],
                [not episode.steps_left for episode in group],
                [self.earned(episode) for episode in group],
            )
            for episode, total in zip(group, totals, strict=True):
                episode.rewards[PROTECTION] = total - episode.reward
        for group in counted:  # Where scores can be negative, a crash would otherwise be the best way to lose.
            for episode in (episode for episode in group if episode.broke_grader):
                episode.rewards[CRASH] = min(other.reward for other in group) - episode.reward
        return counted

    def prices(self, episode: Episode) -> dict[int, float]:
        """By turn, what each call of a scored win was charged, as a share of what the win earned."""
        if not episode.won:
            return {}
        earned = earned if (earned := self.earned(episode)) > 0 else 1.0
        turns = enumerate(episode.turns)
        return {number: -turn.reward / earned for number, turn in turns if turn.is_optional and turn.reward < 0}

    def earned(self, episode: Episode) -> float:
        """The part of a scored episode's reward that says how well the task was done."""
        if episode.ending == "vetoed":
            return 0.0
        return sum(term.credit(episode.rewards[term.name]) for term in self.terms if term.may_grade)

    def _values(self, term: Term, episodes: Sequence[Episode], step: int, steps: int) -> list[float | None]:
        """An episode that hung its grader has no world left, which any function but `success` might read."""
        is_shown = [episode.ungraded != "hung" or term.name == "success" for episode in episodes]
        shown = list(compress(episodes, is_shown))
        values = iter(term(shown, step, steps, self.state[term.name]) if shown else ())
        return [next(values) if flag else 0.0 for flag in is_shown]

    def _require_support(self, env: Environment) -> None:
        tasks = env.tasks("train")
        for term in self.terms:
            term.require_inputs(tasks, env.has_world)
        if (priced := priced_tools(self._settings)) and env.tools:  # An own agent's are unknown until it runs.
            require_tools("grpo.rewards.tool_cost.prices", priced, env.tools)
        if not env.has_verdict and ("success" in self._settings.rewards or self._settings.judge):
            needy = "grpo.judge" if self._settings.judge else "The reward 'success'"
            raise InputError(f"{needy} needs episodes that can be won. {NO_VERDICT}")


def priced_tools(settings: GrpoSettings) -> list[str]:
    """The tools that `tool_cost` names. A misspelt one would be charged the usual price in silence."""
    term = settings.rewards.get("tool_cost")
    prices = (term.model_extra or {}).get("prices") if term else None
    return list(prices) if isinstance(prices, dict) else []


def protected(
    rewards: Sequence[float], won: Sequence[bool], used_all_steps: Sequence[bool], earned: Sequence[float]
) -> list[float]:
    """The group's rewards, with losses lowered as far as two rules need. Wins never move.

    A loss that ended early pays the highest costs of any loss, so that stopping never saves one. It keeps the part
    of its reward that it `earned`, such as partial credit.
    Every loss is at least `WIN_MARGIN` below every win.
    """
    wins = [reward for reward, win in zip(rewards, won, strict=True) if win]
    costs = [reward - credit for reward, credit, win in zip(rewards, earned, won, strict=True) if not win]
    levelled = [
        reward if win or whole else credit + min(costs)
        for reward, credit, win, whole in zip(rewards, earned, won, used_all_steps, strict=True)
    ]
    if not wins or not costs:
        return levelled
    best_loss = max(reward for reward, win in zip(levelled, won, strict=True) if not win)
    drop = max(best_loss + WIN_MARGIN - min(wins), 0)
    return [reward if win else reward - drop for reward, win in zip(levelled, won, strict=True)]
