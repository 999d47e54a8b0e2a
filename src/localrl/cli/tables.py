"""The tables of scores, builds, rounds, plans and checkups."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table

from localrl import console

_FEATURES = {
    "shared_prefixes": "shared prefixes",
    "tools": "tool calls",
    "thinking": "thinking",
    "merged": "merged and FP8 builds",
    "gguf": "GGUF builds",
    "ollama": "Ollama build",
}
_NAMES = {"sft": "SFT", "grpo": "GRPO", "gguf": "GGUF"}
_ORDER = ("base", "start", "sft", "distill", "grpo", "merged", "gguf", "endpoint")
_VERDICTS = {True: "passed", False: "FAILED", None: "unchecked"}


def print_scores(scores: dict[str, Any]) -> None:
    caption = "Calls and tokens are means for an episode."
    if env := next(iter(scores.values())).get("env"):
        caption += " An episode of {name} may take {max_steps} steps.".format(**env)
    figures = [score for model in scores.values() for score in model["splits"].values()]
    extras = {
        "score": any(score.get("score", score["success"]) != score["success"] for score in figures),
        **{name: any(score.get(name) for score in figures) for name in ("flagged", "failed")},
    }
    shown = [name for name, needed in extras.items() if needed]
    calls = kinds_of_calls(figures)
    titles = ("tasks", "success", "95% interval", *shown, *(name.replace("_", " ") for name in calls), "tokens")
    table = _table(["split", "model"], titles, caption)
    for split in next(iter(scores.values()))["splits"]:
        for name in filter(scores.__contains__, _ORDER):
            score = scores[name]["splits"][split]
            table.add_row(
                split,
                _NAMES.get(name, name),
                str(score["episodes"]),
                f"{score['success']:.1%}",
                "{:.1%} to {:.1%}".format(*score["interval"]),
                *(figure(score.get(name), ".3g") for name in shown),
                *(figure(score.get(name), ".2f") for name in calls),
                figure(score["tokens"], ".0f"),
            )
    console.show(table)
    for split in next(iter(scores.values()))["splits"]:
        for name in filter(scores.__contains__, _ORDER):
            print_calls_by_name(f"{_NAMES.get(name, name)}, {split}", scores[name]["splits"][split])


def kinds_of_calls(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The columns of calls that are worth showing."""
    return [name for name in ("harness_calls", "tool_calls") if any(row.get(name) for row in rows)] or ["harness_calls"]


def print_calls_by_name(label: str, score: dict[str, Any]) -> None:
    if calls := score.get("calls_by_name"):
        console.show(f"Tool calls of {label}: {', '.join(f'{name} {mean:.2f}' for name, mean in calls.items())}.")


def print_builds(builds: list[dict[str, Any]], folder: Path) -> None:
    caption = f"KL is from the trained model, in nats a token. The base's is {builds[0]['kl_base']:.3g}."
    played = any(build["play"] for build in builds)
    table = _table(["build"], ("GB", "KL", "limit", "top-1", *(["tasks won"] if played else []), "check"), caption)
    for build in builds:
        play = build["play"]
        won = f"{play['outcomes'].count('1')} of {play['episodes']}" if play else "-"
        table.add_row(
            build["name"],
            f"{build['bytes'] / 1e9:.2f}",
            figure(build["kl"], ".2g"),
            f"{build['max_kl_share'] * build['kl_base']:.2g}",
            figure(build["top1"], ".1%"),
            *([won] if played else []),
            _VERDICTS[build["ok"]],
        )
    console.show(table)
    for build in builds:
        for line in (*([str(folder / build["path"])] if build["path"] else []), *build["notes"]):
            console.show(f"{build['name']}: {line}")


def print_rounds(result: dict[str, Any]) -> None:
    kinds = list(result["start"]["kinds"])
    caption = "For each capability: its success, and the examples of it that the round learned from."
    table = _table(["round"], ("success", *kinds, "promoted"), caption)
    for record in ({"round": "start", "scores": result["start"]}, *result["rounds"]):
        scores, counts = record["scores"] or {"kinds": {}}, record.get("learned_from")
        cells = [
            figure(scores["kinds"].get(kind, {}).get("success"), ".0%")
            + (f" ({counts.get(kind, 0)})" if counts else "")
            for kind in kinds
        ]
        promoted = {True: "yes", False: "no", None: ""}[record.get("promoted")]
        table.add_row(str(record["round"]), figure(scores.get("success"), ".1%"), *cells, promoted)
    console.show(table)


def print_plan(plan: dict[str, Any]) -> None:
    from localrl.memory_plan.plan import advice_sentence

    phases = [_NAMES.get(phase, phase) for phase in plan["parts"]]
    table = _table(["GiB"], phases, "Every episode is taken to fill the context.")
    for part in sorted(dict.fromkeys(part for parts in plan["parts"].values() for part in parts), key="margin".__eq__):
        table.add_row(part, *(figure(parts.get(part), ".2f") for parts in plan["parts"].values()))
    table.add_row("total", *(f"{total:.2f}" for total in plan["phases"].values()), style="bold")
    console.show(f"{plan['parameters']:,} parameters")
    console.show(table)
    disk = ", ".join(f"{name} {size:.1f}" for name, size in plan["disk_gb"].items())
    console.show(f"Disk: {sum(plan['disk_gb'].values()):.1f} GB ({disk}).")
    verdict = f"The peak of {plan['peak_gib']:.1f} GiB {'fits' if plan['fits'] else 'does not fit'} {plan['machine']}."
    console.show(verdict if plan["fits"] else f"{verdict} {advice_sentence(plan)}")
    _print_support(plan["support"])
    _print_night(plan["night"])


def _print_support(support: dict[str, str | None]) -> None:
    titles: dict[str | None, list[str]] = {}
    for name, cause in support.items():
        titles.setdefault(cause, []).append(_FEATURES[name])
    if present := titles.pop(None, None):
        console.show(f"This model gets: {', '.join(present)}.")
    for cause, missing in titles.items():
        console.show(f"It gets no {' or '.join(missing)}. {cause}")


def _print_night(night: dict[str, Any]) -> None:
    if "reason" in night:
        console.show(f"No time is estimated, as {night['reason']}.")
        return
    speeds = ", ".join(f"{name} {speed:,.0f}" for name, speed in night["tokens_per_second"].items())
    console.show(f"Tokens a second on this {'GPU' if night['device'] == 'cuda' else 'CPU'}: {speeds}.")
    for one in night["estimates"].values():
        console.show(
            "With episodes of {turns} steps and {tokens:,} tokens, "
            "GRPO plays {episodes:,} in {hours:.1f} hours, and ends at step {steps}.".format(**one)
        )
    console.show("These are rough, and leave out the environment's own time, validation and the other stages.")


def print_dry_run(result: dict[str, Any]) -> None:
    if result["prompt"]:
        console.show(f"The first prompt, as the model will read it:\n\n{result['prompt']}")
    if episodes := result["episodes"]:
        table = _table(["task", "ending", "rewards"], ("turns", "tool calls"), f"Played by {result['player']}.")
        for one in episodes:
            rewards = ", ".join(f"{name} {value:.3g}" for name, value in one["rewards"].items() if value)
            table.add_row(one["task"], one["ending"], rewards or "-", str(one["turns"]), str(one["tool_calls"]))
        console.show(table)
    if estimate := result["estimate"]:
        calls = " They make about {tool_calls:,} real tool calls, at the {calls_per_episode:.2g} each of {basis}."
        text = "The run plays {episodes:,} episodes, besides validation." + calls * bool(estimate["tool_calls"])
        console.show(text.format(**estimate))
    for kind in ("note", "problem"):
        for text in result[f"{kind}s"]:
            console.show(f"{kind.capitalize()}: {text}")
    if result["ok"]:
        console.show("No problem was found.")


def print_checkup(report: dict[str, Any]) -> None:
    """Plain lines, which survive being pasted."""
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    verdicts = {name: f"{entry['status']}: {entry['detail']}" for name, entry in report["backends"].items()}
    notes = [("note", note) for note in report["notes"]]
    for name, text in [*report["machine"].items(), ("versions", versions), *verdicts.items(), *notes]:
        console.show(f"{name:13} {text}")


def _table(names: Sequence[str], figures: Sequence[str], caption: str) -> Table:
    return Table(*names, *(Column(title, justify="right") for title in figures), box=box.SIMPLE_HEAD, caption=caption)


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
