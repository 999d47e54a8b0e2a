"""The one episode loop.

It is a generator that does no input or output. It yields what it needs next, completions or an environment step,
and is sent the result. So demonstrations, training, evaluation, exports and serving give the model the same prompts.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from localrl.chat.actions import InvalidAction, WithheldAction
from localrl.envs.protocol import StepResult
from localrl.harness.context import CHECK, context, in_view, nudge
from localrl.harness.experience import Experience
from localrl.harness.workspace import Workspace
from localrl.records import FINAL, Action, Choice, Ending, Episode, Turn, derive_seed
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest, Requesting
from localrl.rollout.spec import EpisodeSpec

Play = Generator[list[CompletionRequest] | Action, Any, None]
"""It is sent `Completions` for a list of requests, and a `StepResult` for an `Action`."""
Selector = Callable[[CompletionRequest, EpisodeSpec], Requesting[tuple[Completion | CompletionError, Choice | None]]]
"""Gets the reply that a turn plays, and may sample several to choose from. See `search/verification.py`."""
_NOT_RUN = "Not run, as the episode had ended."


def play(episode: Episode, spec: EpisodeSpec, experience: Experience, seed: int, select: Selector) -> Play:
    """Plays an episode that has its opening, and fills in the rest."""
    workspace = Workspace(spec.harness, experience, spec.env.perceive)
    workspace.begin(episode.opening)
    yield from play_on(episode, spec, workspace, seed, select)


def play_on(episode: Episode, spec: EpisodeSpec, workspace: Workspace, seed: int, select: Selector) -> Play:
    """Goes on from the turns that the episode has, which the workspace has seen."""
    harness = spec.harness
    episode.guidance = workspace.skills(episode.task, episode.opening) | episode.guidance
    episode.recalled = workspace.recalled
    while episode.ending is None:
        number, shown = len(episode.turns), workspace.shown() | nudge(episode.turns, harness.nudge_after)
        messages = context(episode, number, shown, harness)
        request = CompletionRequest(messages, spec.actions.tools, derive_seed(seed, number), episode, shown)
        reply, choice = yield from select(request, spec)
        if isinstance(reply, CompletionError):
            episode.ending, episode.error = reply.ending, reply.error
            return

        turn = Turn(reply.message, None, "", cut_off=reply.cut_off, shown=shown, tokens=reply.tokens, choice=choice)
        try:
            if reply.cut_off:
                raise InvalidAction("Your reply was too long.")
            actions = spec.actions.read_all(reply.message)
        except InvalidAction as problem:
            result = StepResult(str(problem), valid=False)
        except WithheldAction as problem:
            result = StepResult("That tool is not on offer.", valid=False, flag=str(problem))
        else:
            turn.action = actions[0]
            turn.harness = turn.action.name in spec.harness_actions
            if turn.harness:
                answer, turn.useless = workspace.call(turn.action, in_view(episode.turns, harness.window))
                result = StepResult(answer)
            elif turn.action.name != FINAL:
                result = yield from _act(turn, actions, workspace)
                turn.read_only = not result.done and all(action.name in spec.env.read_only for action in actions)
            elif harness.check_before_finishing and episode.standing_turns == episode.turns:
                episode.max_steps += 1  # The check is the harness's idea, and must not cost the answer.
                result = StepResult(CHECK)
            else:
                result = StepResult("", done=True)
        turn.observation, turn.valid, episode.told_won = result.observation, result.valid, result.won
        episode.turns.append(turn)
        episode.ending, episode.reason = _ending(episode, result, spec.agent.max_invalid), result.flag


def _act(turn: Turn, actions: list[Action], workspace: Workspace) -> Generator[Action, StepResult, StepResult]:
    """Several calls are made in order, until one ends the episode. They are one step, which is valid if all are."""
    results: list[StepResult] = []
    for action in actions:
        results.append(last := (yield action))
        workspace.observe(action, last.observation)
        if last.done or last.flag:
            break
    if len(actions) == 1:
        return last
    turn.calls = actions[: len(results)]
    turn.results = [result.observation for result in results] + [_NOT_RUN] * (len(actions) - len(results))
    return replace(last, observation="\n".join(turn.results), valid=all(result.valid for result in results))


def _ending(episode: Episode, result: StepResult, max_invalid: int) -> Ending | None:
    if result.flag:
        return "flagged"
    if result.done:
        return "won" if result.won else "lost"
    if len(episode.turns) >= episode.max_steps:
        return "out_of_steps"
    # A harness call is always answered. If that broke a run of invalid actions, GRPO would learn to stall with calls.
    attempts = [turn for turn in episode.turns if not turn.harness]
    if sum(not turn.valid for turn in attempts[-max_invalid:]) == max_invalid:
        return "stuck"
    return None
