"""Models in this process, shared by the threads of many requests."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import replace
from queue import Empty, SimpleQueue

from localrl.chat.format import RenderError
from localrl.chat.tool_calls import assistant_message, calls_in, parameters_of
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.requests import Agent, Completion, CompletionError, CompletionRequest
from localrl.rollout.scheduler import RequestQueue
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler
from localrl.serve.requests import RequestError, ServedRequest, bad_request
from localrl.serve.stream_writer import until

_WEIGHTS = threading.Lock()
"""A distilled verifier switches the adapter that the policy samples with."""
_MOST_CHARS_A_TOKEN = 16
"""Prose has about 4. Tokenizing takes some 250 bytes a character, so what cannot fit is refused before it."""
_Job = tuple[Prompt, Future[Sample]]


class BatchingSampler(Sampler):
    """A sampler for many threads: one worker samples for them all, in batches where it can."""

    def __init__(self, sampler: Sampler, most: int) -> None:
        self._sampler = sampler
        self._most = most
        self._arrivals: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._closed = False
        self._thread.start()

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        jobs = [(replace(prompt, decoding=prompt.decoding or decoding), Future[Sample]()) for prompt in prompts]
        for job in jobs:
            self._arrivals.put(job)
        return [future.result() for _, future in jobs]

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _work(self) -> None:
        live: dict[Prompt, Future[Sample]] = {}
        while live or not self._closed:
            with suppress(Empty):
                while len(live) < self._most and not self._closed:
                    job = self._arrivals.get(block=not live)
                    live |= [job] if job else []
                    self._closed = job is None
            if live:
                self._step(live)

    def _step(self, live: dict[Prompt, Future[Sample]]) -> None:
        prompts = list(live)
        assert prompts[0].decoding
        try:
            with _WEIGHTS:
                samples = self._sampler.advance(prompts, prompts[0].decoding)
        except Exception as error:  # It goes to the waiting requests, and the worker carries on.
            for prompt in prompts:
                live.pop(prompt).set_exception(error)
            return
        for prompt, sample in zip(prompts, samples, strict=True):
            if sample:
                live.pop(prompt).set_result(sample)


class LocalModel(ModelAgent):
    """A model in this process as a served agent. Its sampler must be a `BatchingSampler`."""

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion | CompletionError | None]:
        return ModelAgent.reply(copy(self), requests)  # An agent remembers the prompts of one caller.

    def _unrendered(self, error: RenderError) -> CompletionError:
        raise bad_request("messages", str(error)) from None

    def _prompt(self, request: CompletionRequest) -> Prompt:
        most = _MOST_CHARS_A_TOKEN * self._max_length
        if isinstance(request, ServedRequest) and len(str([request.messages, request.tools])) > most:
            problem = f"The conversation is over {most:,} characters, too long for {self._max_length:,} tokens"
            raise RequestError(400, "context_length_exceeded", f"{problem} (model.max_length).", "messages")
        # A sampler drops an episode's cache when it ends, which a served one does at every reply.
        prompt = replace(super()._prompt(request), episode=copy(request.episode))
        if not isinstance(request, ServedRequest):
            return prompt
        options, left = request.options, max(self._max_length - len(prompt.ids), 1)
        if options.passed_on.get("response_format") not in (None, {"type": "text"}):
            raise bad_request("response_format", "Only an endpoint behind localrl can hold a model to a format.")
        if request.tools and self._chat.parser is None:
            raise bad_request("tools", "localrl cannot read this model's tool calls. Serve it from an endpoint.")

        def watch(ids: list[int]) -> bool:
            if not options.watch and not options.stops:
                return options.wanted()
            partial = self._chat.parse(ids)
            if options.watch:
                options.watch(partial)
            return options.wanted() and until(partial["content"], options.stops) == partial["content"]

        decoding = replace(prompt.decoding or self._decoding, max_tokens=min(options.max_tokens or left, left))
        return replace(prompt, decoding=decoding, watch=watch)

    def _read(self, request: CompletionRequest, prompt: Prompt, sample: Sample | None) -> Completion | None:
        reply = super()._read(replace(request, episode=replace(request.episode, turns=[])), prompt, sample)
        assert reply
        if not isinstance(request, ServedRequest):
            return reply
        named = [parameters_of(call.name, request.tools) is not None for call in calls_in(reply.message)]
        if sample and named and not any(named) and not request.options.has_tools:
            reply = replace(reply, message=self._chat.parse(sample.ids))
        if (text := until(reply.message["content"], request.options.stops)) != reply.message["content"]:
            message = assistant_message(text, reasoning=reply.message.get("reasoning_content", ""))
            return replace(reply, message=message, cut_off=False)
        return reply


class LockedAgent:
    """Lets many threads use an agent that is not thread-safe, one at a time."""

    def __init__(self, agent: Agent, most: int) -> None:
        self._agent = agent
        self._most = most

    def reply(self, requests: Sequence[CompletionRequest]) -> Sequence[Completion | CompletionError]:
        with _WEIGHTS:
            queue = RequestQueue(self._agent, self._most)
            while (answers := queue.take(requests)) is None:
                queue.work(requests)
        return answers
