"""`localrl serve` and `localrl chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from localrl import api, console
from localrl.cli.failures import explained
from localrl.cli.options import EndpointKey, EndpointModel, Overrides

Served = Annotated[
    str, typer.Argument(metavar="TARGET", help="A run, an adapter, a model, a GGUF file or an endpoint's address.")
]
HarnessOf = Annotated[
    str | None, typer.Option(help="A recipe or a run whose harness to use. Default: the target's own.")
]
Project = Annotated[Path | None, typer.Option(metavar="DIR", help="A project's folder. The workspace is files in it.")]
Logs = Annotated[Path | None, typer.Option(metavar="DIR", help="Log every exchange here, redacted.")]
_STYLES = {"reasoning_content": "dim italic", "harness": "cyan", "world": "dim", "error": "red"}


def serve(
    target: Served,
    overrides: Overrides = None,
    recipe: HarnessOf = None,
    model: EndpointModel = None,
    api_key_env: EndpointKey = None,
    workspace: Project = None,
    log: Logs = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs --client-key-env.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    client_key_env: Annotated[
        str | None, typer.Option(help="The variable that holds the key that clients must send.")
    ] = None,
) -> None:
    """Serve a model with its harness, as an OpenAI-compatible endpoint."""
    with explained():
        api.serve_model(
            target,
            overrides or (),
            recipe=recipe,
            model=model,
            api_key_env=api_key_env,
            workspace=workspace,
            log=log,
            host=host,
            port=port,
            client_key_env=client_key_env,
        )


def chat(
    target: Served,
    overrides: Overrides = None,
    recipe: HarnessOf = None,
    model: EndpointModel = None,
    api_key_env: EndpointKey = None,
    workspace: Project = None,
    log: Logs = None,
    play: Annotated[bool, typer.Option("--play", help="Watch it play the first held-out task.")] = False,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Watch it play this task.")] = None,
) -> None:
    """Talk to a run or a model, or watch it play a task. The harness's calls are shown in brackets."""
    screen = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
    last = ""

    def show(kind: str, text: str) -> None:
        nonlocal last
        screen.print("\n" * (last not in ("", kind)) + console.plain(text), style=_STYLES.get(kind), end="")
        last = "" if text.endswith("\n") else kind

    with explained():
        from localrl.commands import chat as chatting
        from localrl.commands import serve as serving
        from localrl.runtime.targets import resolve_target

        served = resolve_target(target, model, api_key_env)
        with serving.opened(served, overrides or (), recipe, workspace, log) as service:
            if play or task:
                episode = chatting.watch(service, task, show)
                calls = episode.extra.get("served_calls", 0)
                show("content", f"{episode.task.id}: {episode.ending}. Harness calls: {calls}.\n")
            else:
                console.say("Type a message. /new starts over, and Ctrl-D ends.")
                chatting.talk(service, _typed(screen), show)


def _typed(screen: Console) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            screen.print("> " * sys.stdin.isatty(), end="")
            yield input()
