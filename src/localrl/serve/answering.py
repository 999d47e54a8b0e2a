"""Runs the episode loop for one request, until the model writes something for the client."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from localrl.chat.tool_calls import assistant_message, calls_in, parameters_of
from localrl.envs.protocol import StepResult
from localrl.harness.workspace import Workspace
from localrl.records import Action, Episode, Message, Turn
from localrl.rollout.loop import play_on
from localrl.rollout.requests import Agent, Completion, CompletionError, CompletionRequest, Completions
from localrl.rollout.search.verification import verified
from localrl.serve.client import Terms
from localrl.serve.failures import NO_VALID_CALL, RequestError, hung_up
from localrl.serve.options import ENDED, GenerationOptions, ServedRequest
from localrl.serve.stream_writer import StreamWriter, settled


@dataclass(frozen=True)
class Listener:
    text: Callable[[str, str], None] | None = None
    """Is given a field of the reply, and what is added to it."""
    hidden: Callable[[Turn], None] = lambda turn: None
    routed: Callable[[str], None] = lambda model: None
    gone: threading.Event = field(default_factory=threading.Event)


class Answering:
    def __init__(
        self, episode: Episode, agent: Agent, wishes: GenerationOptions, temperature: float | None, listener: Listener
    ) -> None:
        self.outlet = StreamWriter(listener.text or (lambda name, text: None))
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0}
        self._episode, self._agent, self._temperature, self._listener = episode, agent, temperature, listener
        self._wishes = replace(wishes, wanted=lambda: not listener.gone.is_set())
        self._told = len(episode.turns)
        self._erred = False
        self._pending: list[Message] = []
        self._gave_up = False

    def run(self, terms: Terms, workspace: Workspace, seed: int, most: int) -> bool:
        """Plays at most `most` turns, and says whether the last is the client's."""
        episode, steps = self._episode, play_on(self._episode, terms, workspace, seed, verified)
        episode.max_steps, episode.ending, first = len(episode.turns) + most, None, len(episode.turns)
        self._pending = [
            m for m in self._pending if parameters_of(calls_in(m)[0].name, terms.actions.offered) is not None
        ]
        try:
            asked = next(steps)
            while not (episode.turns[first:] and episode.turns[-1].cut_off):
                self._tell(len(episode.turns), terms)
                asked = steps.send(
                    StepResult("", done=True) if isinstance(asked, Action) else self._answer(asked, terms)
                )
        except StopIteration:
            pass
        if episode.ending == "out_of_context":
            raise RequestError(
                400, "context_length_exceeded", "The conversation is over the context length.", "messages"
            )
        if episode.error or self._gave_up:
            raise RequestError(502, "upstream_error", episode.error or "The model gave no reply.")
        return episode.ending == "lost" or episode.turns[-1].cut_off

    def finish(self, terms: Terms) -> tuple[Message, str]:
        """The reply as the client gets it, and why it ended. A call that is cut off does not go out."""
        last = self._episode.turns[-1]
        if not last.valid and not last.cut_off and (terms.must_call or calls_in(last.message)):
            wanted = "the call that tool_choice asks for" if terms.must_call else "a valid call"
            raise RequestError(502, NO_VALID_CALL, f"The model did not make {wanted}, though it was asked again.")
        self._tell(len(self._episode.turns) - 1, terms)
        self.outlet.write(last.message)
        whole, own = self.outlet.whole, dict(last.message)
        if not last.valid:
            own.pop("tool_calls", None)
        reason = own.pop(ENDED, "length" if last.cut_off else "stop")
        last.message = own | {"content": own["content"] or own.get("refusal", "")}
        message = own | assistant_message(whole["content"], reasoning=whole["reasoning_content"])
        return message, "tool_calls" if "tool_calls" in message else reason

    def _tell(self, until: int, terms: Terms) -> None:
        """What the model says beside a harness call is part of its reply, as it may have gone out already."""
        for turn in self._episode.turns[self._told : until]:
            message = turn.message if turn.valid else settled(turn.message, self._wishes.stops, True)
            self.outlet.write(message if self._is_live(terms) else message | {"content": ""})
            self.outlet.next_turn()
            self._erred |= not turn.valid
            self._listener.hidden(turn)
        self._told = max(self._told, until)

    def _is_live(self, terms: Terms) -> bool:
        """Whether all text is for the client.

        A command may be the harness's, and a candidate or an answer be withdrawn. So may text in place of a call that
        is required, and a further attempt after a mistake.
        """
        may_be_withdrawn = terms.harness.verify or terms.harness.check_before_finishing or terms.must_call
        return not (terms.in_commands or may_be_withdrawn or self._erred)

    def _answer(self, asks: list[CompletionRequest], terms: Terms) -> Completions:
        if self._listener.gone.is_set():
            raise hung_up()
        if self._pending:
            return [Completion(self._pending.pop(0))]
        answers = [answer for answer in self._agent.reply([self._order(ask, terms) for ask in asks]) if answer]
        if self._listener.gone.is_set():
            raise hung_up()
        self._gave_up = (
            asks[0].role == "policy" and isinstance(answers[0], CompletionError) and answers[0].ending == "lost"
        )
        for reply in (answer for answer in answers if isinstance(answer, Completion)):
            tokens = reply.tokens
            if asks[0].role == "policy":  # The last prompt alone, as clients read it to tell how full the context is.
                self.usage["prompt_tokens"] = len(tokens.added) if tokens else reply.billed - reply.written
            self.usage["completion_tokens"] += len(tokens.reply) if tokens else reply.written
        return [one if isinstance(one, CompletionError) else self._one_step(one, terms) for one in answers]

    def _order(self, ask: CompletionRequest, terms: Terms) -> CompletionRequest:
        if ask.role != "policy":
            return ask
        wishes = self._wishes
        if self._is_live(terms) and self._listener.text:
            wishes = replace(
                wishes, watch=lambda partial: self.outlet.write(settled(partial, wishes.stops, bool(ask.tools)))
            )
        return ServedRequest.of(ask, wishes=wishes, temperature=ask.temperature or self._temperature)

    def _one_step(self, reply: Completion, terms: Terms) -> Completion:
        """Of several calls, the harness's are played one by one, and then the client gets its own together.

        A verifier judges one call, so with one the others are dropped.
        """
        calls, message = calls_in(reply.message), reply.message
        steps = [[call] for call in calls if call.name in terms.harness_actions]
        steps += filter(None, [[call for call in calls if call.name not in terms.harness_actions]])
        steps = [calls[:1]] if terms.harness.verify or reply.cut_off else steps or [[]]
        self._pending += [assistant_message("", step) for step in steps[1:]]
        message = message | assistant_message(message["content"], steps[0])
        return replace(reply, message=message, tokens=None)
