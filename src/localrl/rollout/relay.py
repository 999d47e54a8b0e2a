"""Plays an episode of the user's own agent, which has its own loop: each request that it makes is one turn.

Like `loop.play`, it yields completion requests to an `EpisodeRunner`. But it adds nothing to their prompts.
"""

from collections.abc import Collection
from dataclasses import replace

from localrl.chat.actions import is_malformed_call
from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.envs.agent.env import AgentEnv
from localrl.envs.agent.exchange import Exchange, error_response
from localrl.envs.agent.session import AgentSession
from localrl.records import ACT, Action, Ending, Episode, Message, Request, Turn, derive_seed
from localrl.rollout.loop import Play
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest
from localrl.rollout.spec import EpisodeSpec

_TOO_LONG = "The request is over this model's maximum context length (model.max_length, less room for a reply)."
_GAVE_UP = "The agent stopped waiting for its replies. Raise its client's time-out, or lower agent.parallel."


def relay(episode: Episode, spec: EpisodeSpec, session: AgentSession, seed: int) -> Play:
    """Requests that come at once, as from parallel sub-agents, are answered in the order that they arrived."""
    env, inbox = spec.env, session.inbox
    assert isinstance(env, AgentEnv)
    asked: list[Exchange] = []
    """The request of each turn."""
    overlong: list[list[Message]] = []
    """Those since the last turn. The agent is told, as by any server, and may try again with less."""
    while exchange := session.next_request():
        for name in exchange.ignored:
            env.warn_once(name, f"The agent's requests set {name}, which is ignored, as training samples freely.")
        if inbox.survived:
            env.warn_once("refusal", f"The agent went on after an error from localrl's endpoint. {inbox.survived}")
        _observe(episode, asked, exchange)
        if not episode.steps_left:
            episode.ending, episode.reason = "out_of_steps", "The agent made more requests than env.max_steps."
            return
        number = len(episode.turns)
        (reply,) = yield [CompletionRequest(exchange.messages, exchange.tools, derive_seed(seed, number), episode)]
        if isinstance(reply, CompletionError):
            if reply.ending != "out_of_context":
                episode.ending, episode.error = reply.ending, reply.error
                return
            episode.spend(overlong_requests=1)
            if exchange.messages in overlong or len(overlong) == episode.max_steps:
                episode.ending, episode.reason = "out_of_context", _TOO_LONG
                return
            overlong.append(exchange.messages)
            inbox.respond(exchange, error_response(400, "context_length_exceeded", _TOO_LONG))
        elif exchange.is_abandoned():  # A reply that the agent never saw must get no credit.
            episode.spend(abandoned_requests=1)
            if episode.extra["abandoned_requests"] > episode.max_steps:
                episode.ending, episode.error = "failed", _GAVE_UP
                return
            inbox.respond(exchange, error_response(408, "timeout", _GAVE_UP))
        else:
            overlong.clear()
            turn = _turn(exchange, _as_delivered(reply, exchange, spec.agent.thinking))
            before = [*asked[-1].messages, episode.turns[-1].message] if asked else []
            turn.request = Request.after(before, asked[-1].tools if asked else None, exchange.messages, exchange.tools)
            if not asked and exchange.messages[0]["role"] == "system":
                episode.system = exchange.messages[0]["content"]
            episode.turns.append(turn)
            asked.append(exchange)
            tokens = turn.tokens
            usage = (tokens.kept + len(tokens.added), len(tokens.reply)) if tokens else (reply.billed, 0)
            inbox.respond(exchange, exchange.answer(turn.message, turn.cut_off, number, *usage))
    _end(episode, session, bool(overlong))
    _mark_read_only(episode, asked, env.read_only)


def _as_delivered(reply: Completion, exchange: Exchange, thinking: bool) -> Completion:
    """Cut at a stop sequence. A teacher's reasoning must not come back in the prompts of a model that has none."""
    message = {key: value for key, value in reply.message.items() if thinking or key != "reasoning_content"}
    if ends := [place for stop in exchange.stops if (place := message["content"].find(stop)) >= 0]:
        stopped = assistant_message(message["content"][: min(ends)], reasoning=message.get("reasoning_content", ""))
        return replace(reply, message=stopped, cut_off=False)
    return replace(reply, message=message)


def _turn(exchange: Exchange, reply: Completion) -> Turn:
    """The agent gets every reply. One that is not valid is marked, so that it can be priced and is never imitated."""
    message, names = reply.message, {tool["function"]["name"] for tool in exchange.tools}
    calls = calls_in(message)
    known = [call for call in calls if call.name in names]
    is_garbled = bool(names) and not calls and is_malformed_call(message["content"])
    action = known[0] if known else None if calls or is_garbled else Action.command(message["content"])
    valid = not reply.cut_off and not is_garbled and known == calls
    several = known if len(calls) > 1 else []
    return Turn(message, action, "", valid, cut_off=reply.cut_off, tokens=reply.tokens, calls=several)


def _observe(episode: Episode, asked: list[Exchange], exchange: Exchange) -> None:
    """Gives a turn its observation, when a request goes on from that turn's conversation."""
    for earlier, turn in zip(reversed(asked), reversed(episode.turns), strict=True):
        if answers := [message["content"] for message in _answers(earlier, turn, exchange)]:
            if not turn.observation:
                turn.observation, turn.results = "\n".join(answers), answers if answers[1:] else []
            return


def _answers(earlier: Exchange, turn: Turn, later: Exchange) -> list[Message]:
    """The messages that answer a turn in a later request. There are none unless that goes on from the turn."""
    size, calls = len(earlier.messages), calls_in(turn.message)
    reply, answers = later.messages[size : size + 1], later.messages[size + 1 : size + 1 + (len(calls) or 1)]
    if not answers or reply[0]["role"] != "assistant" or calls_in(reply[0]) != calls:
        return []
    is_whole = not calls or [answer["role"] for answer in answers] == ["tool"] * len(calls)
    return answers if is_whole and later.messages[:size] == earlier.messages else []


def _mark_read_only(episode: Episode, asked: list[Exchange], tools: Collection[str]) -> None:
    """Only where all later requests go on from the call. Elsewhere, the agent may have used its result in any way."""
    for number, turn in enumerate(episode.turns[:-1]):
        if turn.valid and turn.tool_calls and all(call.name in tools for call in turn.tool_calls):
            turn.read_only = all(_answers(asked[number], turn, later) for later in asked[number + 1 :])


def _end(episode: Episode, session: AgentSession, was_overlong: bool) -> None:
    """What goes wrong after a reply is the model's loss, as the reply has usually caused it and must not gain by that.

    What goes wrong before any, or after a request to an API that we do not serve, is not the model's doing.
    """
    exit, refusal = session.exit, session.inbox.refusal
    unserved = refusal if session.inbox.is_misrouted else ""
    hang = f"The agent neither made a request nor finished in {session.timeout:g} seconds (env.timeout)."
    trouble = hang if exit is None else exit.crash
    ending: Ending = "lost" if not trouble else "hung" if exit is None else "crashed"
    if exit and exit.outage:
        episode.ending, episode.error = "failed", exit.outage
    elif was_overlong and (trouble or not episode.turns):
        episode.ending, episode.reason = "out_of_context", _TOO_LONG
    elif not episode.turns:
        cause = trouble or "It must use the address and the key that it is given."
        episode.ending, episode.error = "failed", f"The agent made no request that was answered. {refusal or cause}"
    elif trouble and (unserved or episode.extra.get("abandoned_requests")):
        episode.ending, episode.error = "failed", f"{unserved or _GAVE_UP} {trouble}"
    else:
        episode.ending, episode.reason = ending, trouble and f"{refusal} {trouble}".strip()
    if episode.turns and (last := episode.turns[-1]).action and last.action.name == ACT and not last.observation:
        last.action = Action.final(last.message["content"])
