"""Plays a few episodes with no model, calls the rewards, and names what would spoil the run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from statistics import fmean, median
from typing import Any

from localrl.chat.format import ChatFormat
from localrl.chat.ollama_form import dropped_keys
from localrl.commands.check.players import AsIfSampled, StandIn
from localrl.commands.check.prompts import Prompt, between_stages, from_ollama
from localrl.commands.run.prompt_form import builds_for_ollama, with_prompt_form
from localrl.data.conversations import Conversation
from localrl.data.corpus import Corpus
from localrl.envs.own.answers import final_answer
from localrl.envs.protocol import require_tools
from localrl.errors import InputError, RunError
from localrl.export.ollama.template import go_template
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import POLICY_STAGES
from localrl.records import Episode, derive_seed
from localrl.rewards.combined import Rewards, priced_tools
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.requests import Agent
from localrl.rollout.runner import EpisodeJob
from localrl.rows.columns import answer_of
from localrl.runtime.loading import Runtime
from localrl.train.grpo.advantages import load_estimator

_EPISODES = 3
"""Fewer than the failures in a row that stop a run, so that each is reported."""
_CONVERSATIONS = 200
_MOST_WORDS_TO_MATCH = 8
_STAND_IN = "a stand-in"


def check_recipe(recipe: Recipe) -> dict[str, Any]:
    """A recipe that cannot be opened raises `InputError`. What is found after that is listed under `problems`."""
    data = Corpus(recipe.sft)
    with Runtime(with_prompt_form(recipe, data.uses_tools), data.uses_tools) as runtime:
        return _DryRun(runtime, data).result()


class _DryRun:
    def __init__(self, runtime: Runtime, data: Corpus) -> None:
        self._runtime, self._recipe = runtime, runtime.recipe
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._learned = [one for one in islice(data, _CONVERSATIONS) if one.exchanges]
        self._chat: ChatFormat | None = None
        self._player = ""
        self._episodes: list[Episode] = []
        self._played: list[Prompt] = []

    def result(self) -> dict[str, Any]:
        with self._noting():
            self._chat = self._runtime.chat
        if self._runtime.env:
            self._play()
        prompt = ""
        with self._noting():
            prompt = self._compare_prompts()
        estimate = self._estimate() if self._episodes else None
        return {
            "ok": not self._problems,
            "player": self._player or None,
            "episodes": [_described(episode) for episode in self._episodes],
            "prompt": prompt,
            "estimate": estimate,
            "problems": list(dict.fromkeys(self._problems)),
            "notes": self._notes,
        }

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            self._problems.append(str(error))

    def _play(self) -> None:
        runtime, recipe, env = self._runtime, self._recipe, self._runtime.engine.spec.env
        rewards = Rewards(recipe.grpo, env) if recipe.grpo else None
        if recipe.grpo:
            load_estimator(recipe.grpo)
        listed = dict.fromkeys(env.tasks("train") or env.tasks("seen") or env.tasks("unseen"))
        if not (tasks := env.usable(listed, _EPISODES)) and listed:
            self._problems.append("Every task was left out, so none could be played. The warnings say why.")
            return
        jobs = [EpisodeJob(task, derive_seed(recipe.seed, "check", task.id)) for task in tasks]
        with self._noting(), ExitStack() as worlds:
            if runtime.grader:
                runtime.grader.require_answer()
            agent = AsIfSampled(
                self._choose_player(), self._chat, recipe.model.max_length, recipe.agent.max_reply_tokens
            )
            self._episodes = worlds.enter_context(runtime.engine.played_for_rewards(jobs, agent, runtime.experience))
            self._played = [(request.messages, request.tools) for request in agent.requests]
            self._problems += self._of_episodes(agent)
            if rewards:
                rewards.score([[episode] for episode in self._episodes], 1)
        if not env.tools and self._played:  # The user's own agent has only now shown its tools.
            offered = [tool for _, tools in self._played for tool in tools]
            with self._noting():
                require_tools("env.read_only", env.read_only, offered)
                require_tools(
                    "grpo.rewards.tool_cost.prices", priced_tools(recipe.grpo) if recipe.grpo else (), offered
                )

    def _choose_player(self) -> Agent:
        recipe, spec = self._recipe, self._runtime.engine.spec
        if recipe.sft and (teacher := recipe.sft.teacher):
            from localrl.rollout.agents.endpoint import EndpointAgent

            self._player = f"the teacher, {teacher.model}"
            return EndpointAgent(teacher, key_setting="sft.teacher.api_key_env")
        if recipe.env and spec.env.has_expert and not recipe.env.missing_expert():
            self._player = "the scripted expert"
            return ExpertAgent(spec)
        self._player = _STAND_IN
        return StandIn(spec)

    def _of_episodes(self, agent: AsIfSampled) -> Iterator[str]:
        """A stand-in's made-up arguments may crash a sound agent, so one crash of its is only noted."""
        recipe, episodes, limit = self._recipe, self._episodes, self._recipe.agent.max_reply_tokens
        is_excused = self._player == _STAND_IN and not all(episode.broke_grader for episode in episodes)
        for episode in episodes:
            if episode.failed:
                yield f"Task {episode.task.id} could not be played. {episode.error}"
            elif episode.broke_grader:
                text = f"Task {episode.task.id} was lost to the {episode.what_broke}. {episode.reason}"
                is_the_graders = self._runtime.grader and episode.what_broke == "grader"
                (self._notes if is_excused and not is_the_graders else self._problems).append(text)
        if agent.longest_prompt + limit > recipe.model.max_length:
            yield f"A prompt and its reply need model.max_length={agent.longest_prompt + limit} or more."
        if agent.longest_reply > limit:
            yield f"A reply of {self._player} took {agent.longest_reply} tokens, and agent.max_reply_tokens is {limit}."
        if recipe.sft and recipe.sft.demonstrations and not any(episode.won for episode in episodes):
            self._notes.append(f"No episode was won by {self._player}, and SFT imitates only wins.")
        if self._matches_sentences():
            yield "The logged replies are sentences, which an answer will hardly ever match. Set env.grader."

    def _matches_sentences(self) -> bool:
        env, logged = self._recipe.env, [e for e in self._episodes if e.task.id.startswith("log-")]
        is_matched = (env and env.name in ("prompts", "mcp")) or any(episode.answer is not None for episode in logged)
        if not logged or not is_matched or self._runtime.grader or getattr(env, "verdict", None):
            return False
        answers = (final_answer(str(answer_of(episode.task.row))) for episode in logged)
        return median(len(answer.split()) for answer in answers) > _MOST_WORDS_TO_MATCH

    def _compare_prompts(self) -> str:
        """Returns the first prompt, as the model will read it."""
        chat, ollama_form = self._chat, bool(self._recipe.agent.ollama_form)
        learned: list[Prompt] = [(one.exchanges[-1][0], one.tools) for one in self._learned]
        if self._played:
            self._problems += between_stages(learned, self._played[0], ollama_form)
        prompts = [*self._played, *learned]
        if ollama_form and (dropped := dropped_keys([tool for _, tools in prompts for tool in tools])):
            self._notes.append(f"Ollama drops {', '.join(dropped)} from the tools' schemas, so training does too.")
        if chat and builds_for_ollama(self._recipe):
            go_template(chat, chat.thinking, bos="")
            self._problems += from_ollama(prompts, chat)
        first = self._played or [(one.exchanges[0][0], one.tools) for one in self._learned[:1]]
        return chat.render(*first[0], chat.thinking, prompt=True) if chat and first else ""

    def _estimate(self) -> dict[str, Any]:
        """Of the whole run, less validation, and before any call is shared within a group."""
        recipe, sft, grpo, env = self._recipe, self._recipe.sft, self._recipe.grpo, self._runtime.engine.spec.env
        count = sft.demonstrations if sft else 0
        count += grpo.steps * grpo.tasks_per_step * grpo.rollouts_per_task if grpo else 0
        if recipe.eval:
            models = {"base", *(stage for stage in POLICY_STAGES if getattr(recipe, stage))}
            models |= {"start"} if recipe.model.adapter else set()
            tasks = sum(len(env.tasks(split)[:most]) for split, most in recipe.eval.tasks.items())
            count += tasks * len(models & set(recipe.eval.models))
        each, basis = fmean(episode.tool_calls for episode in self._episodes), self._player
        if each and (logged := _calls_in_each(self._learned)):
            each, basis = logged, "sft.data"
        return {"episodes": count, "tool_calls": round(count * each), "calls_per_episode": each, "basis": basis}


def _calls_in_each(conversations: Sequence[Conversation]) -> float:
    counts = [sum(len(reply.get("tool_calls", ())) for _, reply in one.exchanges) for one in conversations]
    return fmean(counts or [0])


def _described(episode: Episode) -> dict[str, Any]:
    return {
        "task": episode.task.id,
        "turns": len(episode.turns),
        "won": episode.won,
        "rewards": episode.rewards,
        "ending": episode.ending,
        "tool_calls": episode.tool_calls,
        "reason": episode.error or episode.reason,
    }
