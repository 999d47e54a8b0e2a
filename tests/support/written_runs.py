"""Run folders whose episodes are written by hand, for tests of the report."""

import json
from dataclasses import replace

from localrl.evaluation.intervals import success_interval
from localrl.evaluation.scores import behaviour
from localrl.recipe.loading import load_recipe
from localrl.records import Action, Episode, Task, Turn
from localrl.runs.logs import write_episodes

ACT = Turn({"content": "take egg"}, Action.command("take egg"), "You take the egg.")
CALL = Turn({"content": "recall egg"}, Action.harness_call("recall", "egg"), "egg is at drawer", harness=True)
USEFUL, NEEDLESS = replace(CALL, value=3.0), replace(CALL, value=0.02, needless=True)
USELESS = replace(CALL, useless=True)
INVALID = Turn({"content": "Sure! To heat an egg, you"}, None, "That is no command.", valid=False)
CUT_OFF = replace(INVALID, cut_off=True)


def played(count, ending, *turns, needed=None):
    return [Episode(Task("", "heat", needed), 8, opening="Heat the egg.", turns=list(turns), ending=ending)] * count


def quickstart():
    """By model and split. GRPO makes fewer calls than SFT in all 144 tasks, and wastes 28 + 2 and 3 + 4 of them."""
    return {
        "base": {
            "seen": played(28, "stuck", CUT_OFF, needed=0) + played(92, "stuck", CUT_OFF, needed=1),
            "unseen": played(24, "stuck", CUT_OFF),
        },
        "sft": {
            "seen": played(28, "won", CALL, CALL, USELESS, ACT, needed=0)
            + played(92, "won", CALL, CALL, CALL, ACT, needed=1),
            "unseen": played(5, "won", CALL, CALL, CALL, ACT) + played(19, "lost", CALL, CALL, CALL, ACT),
        },
        "grpo": {
            "seen": played(28, "won", NEEDLESS, ACT, needed=0)
            + played(90, "won", USEFUL, ACT, needed=1)
            + played(2, "won", NEEDLESS, ACT, needed=1),
            "unseen": played(4, "won", NEEDLESS, ACT)
            + played(4, "won", USEFUL, ACT)
            + played(3, "lost", CALL, USELESS, ACT)
            + played(13, "lost", CALL, ACT),
        },
    }


def score(episodes):
    scored = [episode for episode in episodes if not episode.failed]
    needs = [episode.task.needed_calls for episode in scored]
    return behaviour(scored) | {
        "interval": success_interval(sum(episode.won for episode in scored), len(scored)),
        "needed_calls": None if None in needs else sum(needs) / len(needs),
        "outcomes": "".join("-" if episode.failed else str(int(episode.won)) for episode in episodes),
    }


def build(name, **changes):
    kind = name.partition("-")[0]
    entry = {"name": name, "format": kind, "path": f"gguf/{name}.gguf" if kind == "gguf" else name, "ok": True}
    return entry | {"bytes": 10**8, "kl": 0.001, "kl_base": 1.0, "top1": 1.0, "adapter_digest": "new"} | changes


def write_run(folder, models, exported=(), **sections):
    """A finished run of the quickstart's recipe, in which nothing was trained."""
    for name in ("episodes", "sft/adapter", "grpo/adapter", *(f"export/{b['path']}" for b in exported if b["path"])):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for model, splits in models.items():
        episodes = [
            replace(episode, task=replace(episode.task, id=f"{split}-{place}"))
            for split in splits
            for place, episode in enumerate(splits[split])
        ]
        write_episodes(folder / f"episodes/eval-{model}.jsonl", episodes)
    scores = {model: {"splits": {split: score(own[split]) for split in own}} for model, own in models.items()}
    summary = {"format": 1, "seconds": {}, "eval": scores, "export": {"builds": list(exported)}}
    step = {"format": 1, "stage": "grpo", "episodes": 36, "harness_calls": 2, "steps": 6, "flat_groups": 0.3}
    steps = [step | {"step": n, "success": n / 20} | ({"needless_calls": 4 / n} if n > 1 else {}) for n in range(1, 21)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in steps))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "recipe.yaml").write_text(json.dumps(load_recipe("quickstart").model_dump() | sections))
    (folder / "run.json").touch()
    return folder
