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
from localrl.serve.client import RequestSpec
from localrl.serve.requests import ENDED, NO_VALID_CALL, GenerationOptions, RequestError, ServedRequest, hung_up
from localrl.serve.stream_writer import StreamWriter, settled


@dataclass(frozen=True)
class Listener:
    """Callbacks through which a caller follows a reply, and the event that it sets to cancel it."""

    text: Callable[[str, str], None] | None = None
    """Is given a field of the reply, and what is added to it."""
    hidden: Callable[[Turn], None] = lambda turn: None
    routed: Callable[[str], None] = lambda model: None
    gone: threading.Event = field(default_factory=threading.Event)


class ReplyLoop:
    """Plays the turns of one reply: it answers the harness's calls, and streams text for the client."""

    def __init__(
        self, episode: Episode, agent: Agent, options: GenerationOptions, temperature: float | None, listener: Listener
    ) -> None:
        self.writer = StreamWriter(listener.text or (lambda name, text: None))
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0}
        self._episode, self._agent, self._temperature, self._listener = episode, agent, temperature, listener
        self._options = replace(options, wanted=lambda: not listener.gone.is_set())
        self._reported = len(episode.turns)
        self._erred = False
        self._pending: list[Message] = []
        self._gave_up = False

    def run(self, spec: RequestSpec, workspace: Workspace, seed: int, most: int) -> bool:
        """Plays at most `most` turns, and says whether the last is the client's."""
        episode, steps = self._episode, play_on(self._episode, spec, workspace, seed, verified)
        episode.max_steps, episode.ending, first = len(episode.turns) + most, None, len(episode.turns)
        offered = spec.actions.offered
        self._pending = [one for one in self._pending if parameters_of(calls_in(one)[0].name, offered) is not None]
        try:
            needed = next(steps)
            while not (episode.turns[first:] and episode.turns[-1].cut_off):
                self._report_hidden_turns(len(episode.turns), spec)
                result = StepResult("", done=True) if isinstance(needed, Action) else self._answer(needed, spec)
                needed = steps.send(result)
        except StopIteration:
            pass
        if episode.ending == "out_of_context":
            raise RequestError(
                400, "context_length_exceeded", "The conversation is over the context length.", "messages"
            )
        if episode.error or self._gave_up:
            raise RequestError(502, "upstream_error", episode.error or "The model gave no reply.")
        return episode.ending == "lost" or episode.turns[-1].cut_off

    def finish(self, spec: RequestSpec) -> tuple[Message, str]:
        """The reply as the client gets it, and why it ended. A call that is cut off does not go out."""
        last = self._episode.turns[-1]
        if not last.valid and not last.cut_off and (spec.must_call or calls_in(last.message)):
            wanted = "the call that tool_choice asks for" if spec.must_call else "a valid call"
            raise RequestError(502, NO_VALID_CALL, f"The model did not make {wanted}, though it was asked again.")
        self._report_hidden_turns(len(self._episode.turns) - 1, spec)
        self.writer.write(last.message)
        whole, own = self.writer.whole, dict(last.message)
        if not last.valid:
            own.pop("tool_calls", None)
        reason = own.pop(ENDED, "length" if last.cut_off else "stop")
        last.message = own | {"content": own["content"] or own.get("refusal", "")}
        message = own | assistant_message(whole["content"], reasoning=whole["reasoning_content"])
        return message, "tool_calls" if "tool_calls" in message else reason

    def _report_hidden_turns(self, until: int, spec: RequestSpec) -> None:
        """What the model says beside a harness call is part of its reply, as it may have gone out already."""
        for turn in self._episode.turns[self._reported : until]:
            message = turn.message if turn.valid else settled(turn.message, self._options.stops, True)
            self.writer.write(message if self._is_live(spec) else message | {"content": ""})
            self.writer.next_turn()
            self._erred |= not turn.valid
            self._listener.hidden(turn)
        self._reported = max(self._reported, until)

    def _is_live(self, spec: RequestSpec) -> bool:
        """Whether all text is for the client.

        A command may be the harness's, and a candidate or an answer be withdrawn. So may text in place of a call that
        is required, and a further attempt after a mistake.
        """
        may_be_withdrawn = spec.harness.verify or spec.harness.check_before_finishing or spec.must_call
        return not (spec.in_commands or may_be_withdrawn or self._erred)

    def _answer(self, requests: list[CompletionRequest], spec: RequestSpec) -> Completions:
        if self._listener.gone.is_set():
            raise hung_up()
        if self._pending:
            return [Completion(self._pending.pop(0))]
        is_policy, served = requests[0].role == "policy", [self._with_options(one, spec) for one in requests]
        answers = [answer for answer in self._agent.reply(served) if answer]
        if self._listener.gone.is_set():
            raise hung_up()
        self._gave_up = is_policy and isinstance(answers[0], CompletionError) and answers[0].ending == "lost"
        for reply in (answer for answer in answers if isinstance(answer, Completion)):
            tokens = reply.tokens
            if is_policy:  # The last prompt alone, as clients read it to tell how full the context is.
                self.usage["prompt_tokens"] = len(tokens.added) if tokens else reply.billed - reply.written
            self.usage["completion_tokens"] += len(tokens.reply) if tokens else reply.written
        return [one if isinstance(one, CompletionError) else self._one_step(one, spec) for one in answers]

    def _with_options(self, request: CompletionRequest, spec: RequestSpec) -> CompletionRequest:
        if request.role != "policy":
            return request
        options = self._options
        if self._is_live(spec) and self._listener.text:
            options = replace(
                options, watch=lambda partial: self.writer.write(settled(partial, options.stops, bool(request.tools)))
            )
        temperature = request.temperature or self._temperature
        return ServedRequest(**vars(replace(request, temperature=temperature)), options=options)

    def _one_step(self, reply: Completion, spec: RequestSpec) -> Completion:
        """Of several calls, the harness's are played one by one, and then the client gets its own together.

        A verifier judges one call, so with one the others are dropped.
        """
        calls, message = calls_in(reply.message), reply.message
        steps = [[call] for call in calls if call.name in spec.harness_actions]
        steps += filter(None, [[call for call in calls if call.name not in spec.harness_actions]])
        steps = [calls[:1]] if spec.harness.verify or reply.cut_off else steps or [[]]
        self._pending += [assistant_message("", step) for step in steps[1:]]
        message = message | assistant_message(message["content"], steps[0])
        return replace(reply, message=message, tokens=None)
