"""Who can be the judge: an endpoint, or the base model with the adapter off."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.recipe.grpo import JudgeSettings
from localrl.records import Episode, Message, Task
from localrl.rewards.judge import Judge, Judgement
from localrl.rollout.requests import CompletionError, CompletionRequest, shrink_to_fit, shrinking
from localrl.rollout.scheduler import run_requests

if TYPE_CHECKING:
    from localrl.models.policy import Policy

Question = Callable[[int], list[Message]]
_VERDICT = re.compile(r"\W*(?:answer\W+|verdict\W+)?(yes|no)\b\W*(.*)", re.IGNORECASE | re.DOTALL)
_AT_ONCE = 8


def endpoint_judge(settings: JudgeSettings) -> Judge:
    """It is asked once here, so that a wrong address or key is found before any training."""
    from localrl.rollout.agents.endpoint import EndpointAgent

    assert settings.endpoint
    agent = EndpointAgent(settings.endpoint, key_setting="grpo.judge.endpoint.api_key_env")
    probe = Episode(Task("probe", "probe"), 1, opening="Do nothing.", ending="won")

    def judge_one(question: Question) -> Judgement:
        ((reply,),) = run_requests(
            agent, [shrink_to_fit(lambda n: [CompletionRequest(question(n), (), 0, probe)], settings.max_chars)], 1
        )
        if isinstance(reply, CompletionError):
            return None, reply.error or "the episode is too long for it."
        if match := _VERDICT.match(reply.message["content"]):
            return match[1].lower() == "yes", " ".join(match[2].split())[:400] or "it cheated."
        return None, f"it said {reply.message['content']!r:.80}."

    def reviewer(questions: Sequence[Question]) -> list[Judgement]:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(judge_one, questions))

    Judge(settings, reviewer).review([probe])
    if probe.failed:
        raise InputError(f"grpo.judge.endpoint: {probe.error}")
    return Judge(settings, reviewer)


def base_judge(settings: JudgeSettings, policy: "Policy", chat: ChatFormat) -> Judge:
    """It writes nothing: its verdict is the probability of Yes against No, as the first token of its answer."""
    import torch

    words = [chat.encode(word)[0] for word in ("Yes", "No")]

    def judge_one(question: Question) -> Judgement:
        prompts = (chat.encode(chat.render(question(n), (), False, True)) for n in shrinking(settings.max_chars))
        if not (ids := next((ids for ids in prompts if len(ids) <= policy.settings.max_length), None)):
            return None, "the episode does not fit in model.max_length."
        hidden = policy.hidden(torch.tensor([ids], device=policy.device))[:, -1]
        sure = policy.logits(hidden)[0, words].softmax(-1)[0].item()
        return sure >= settings.threshold, f"the base model is {sure:.0%} sure that it cheated."

    def reviewer(questions: Sequence[Question]) -> list[Judgement]:
        policy.rest_engine()
        with torch.no_grad(), policy.model.disable_adapter():
            return [judge_one(question) for question in questions]

    return Judge(settings, reviewer)
