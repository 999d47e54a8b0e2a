"""Writes a recipe's builds. A GGUF file gets its name only after it has loaded and played."""

import re
from pathlib import Path
from typing import Any

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.errors import RunError
from localrl.export.converter import convert
from localrl.export.merge import write_merged
from localrl.files import staged
from localrl.harness.experience import Experience
from localrl.models.policy import Policy
from localrl.recipe.schema import Recipe
from localrl.rollout.driver import Driver
from localrl.rollout.model_agent import ModelAgent
from localrl.runs.folder import RunFolder
from localrl.runs.logs import write_episodes
from localrl.sampling.protocol import Decoding, Prompt, Sampler


def export_merged(policy: Policy, chat: ChatFormat, folder: RunFolder) -> None:
    console.say("Merging the adapter.")
    with staged(folder.merged) as partial:
        write_merged(policy, chat, partial)


def export_gguf(
    converter: Path, recipe: Recipe, chat: ChatFormat, driver: Driver | None, experience: Experience, folder: RunFolder
) -> dict[str, Any]:
    """Converts the merged build, and returns what the summary records of it."""
    from localrl.sampling.llama_cpp import LlamaCppSampler

    assert recipe.export
    name = re.sub(r"[^\w.-]+", "-", Path(recipe.model.name).name)
    path = folder.export / "gguf" / f"{name}-{recipe.export.gguf_type}.gguf"
    console.say(f"Writing {path.name}.")
    with staged(path) as partial:
        convert(converter, folder.merged, partial, recipe.export.gguf_type, name)
        try:
            sampler = LlamaCppSampler(partial, recipe.model.max_length)
        except ValueError as error:
            raise RunError(f"llama.cpp cannot load the GGUF file that its converter wrote: {error}") from None
        try:
            trial = _play(sampler, recipe, chat, driver, experience, folder) if driver else _greet(sampler, chat)
        finally:
            sampler.close()
    return {"gguf": path.relative_to(folder.path).as_posix(), "trial": trial}


def _play(
    sampler: Sampler, recipe: Recipe, chat: ChatFormat, driver: Driver, experience: Experience, folder: RunFolder
) -> dict[str, Any]:
    env = driver.rules.env
    task = (env.tasks("seen") or env.tasks("train") or env.tasks("unseen"))[0]
    (episode,) = driver.play([(task, 0)], ModelAgent(sampler, chat, recipe, temperature=0.0), experience)
    if episode.failed or not episode.turns:
        raise RunError(f"The GGUF file could not play {task.id}: {episode.error or 'its prompt is too long'}")
    write_episodes(folder.episodes / "export-gguf.jsonl", [episode])
    console.say(f"In llama.cpp it played {task.id}: {episode.ending}, in {len(episode.turns)} steps.")
    return {"task": task.id, "ending": episode.ending, "steps": len(episode.turns)}


def _greet(sampler: Sampler, chat: ChatFormat) -> dict[str, Any]:
    """The trial for a recipe with no environment."""
    prompt = Prompt(chat.prompt([{"role": "user", "content": "Hello."}]), 0)
    (sample,) = sampler.sample([prompt], Decoding(0.0, 16, chat.stop_ids))
    reply = chat.parse(sample.ids)["content"]
    console.say(f"In llama.cpp it answered 'Hello.' with {reply!r}.")
    return {"reply": reply}
