"""Writes tests/fixtures/release-X.Y: what a user of this release has stored.

Run it as the last step of a release: `python scripts/keep_release.py`. The folders of earlier releases never change.
"""

import json
import shutil
import sys
import tempfile
import threading
from contextlib import chdir, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from fastapi.testclient import TestClient
from release_folder import MODEL, ROOT, digests, leaks, on_the_hub
from transformers import LlamaConfig, LlamaForCausalLM

import localrl
from localrl.commands import serve as serving
from localrl.commands.doctor.tiny import save_model
from localrl.commands.run.pipeline import run_recipe
from localrl.recipe import yaml_io
from localrl.recipe.loading import load_recipe
from localrl.recipe.stages import POLICY_STAGES
from localrl.runs.logs import MetricsLog
from localrl.runtime.targets import resolve_target
from localrl.serve.app import build_app

_STEPS = 3
_RECIPE = {
    "model": {"name": MODEL, "precision": "float32", "lora_rank": 2, "max_length": 1024, "backend": "transformers"},
    "env": {"name": "household", "houses": 1},
    "agent": {"max_reply_tokens": 32, "max_invalid": 1},
    "sft": {"demonstrations": 3, "accumulation": 1, "epochs": 3, "max_steps": _STEPS, "checkpoint_every": 1},
    "distill": {
        "teacher": {"name": MODEL, "quantization": "none"},
        **{"steps": _STEPS, "tasks_per_step": 1, "test_tasks": 1, "checkpoint_every": 1},
    },
    "grpo": {
        **{"steps": _STEPS, "tasks_per_step": 1, "group_size": 2, "learning_rate": 1e-3, "schedule": "linear"},
        **{"protect_wins": False, "rewards": {"success": {}, "varied": {"file": "varied.py"}}},
    },
    "eval": {"tasks": {"seen": 1, "unseen": 0}, "models": ["base", "grpo"]},
    "export": {"to": ["merged"], "check_tokens": 64, "enforce_kl": False},
}
_REWARD = '''def varied(episodes, state):
    """A random model wins nothing, and a group of equal rewards would skip the update."""
    state["calls"] = state.get("calls", 0) + 1
    return [index % 2 for index in range(len(episodes))]
'''
_SAID = ("commit read the code", "commit mend the parser", "note The tests need make check")


def _model(folder: Path) -> None:
    save_model(folder)
    config = LlamaConfig.from_pretrained(folder)
    config.update({"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8})
    torch.manual_seed(0)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def _run(name: str, stop_in: str | None = None) -> None:
    """It is stopped with its last step logged, and not yet in a checkpoint."""
    append = MetricsLog.append

    def stopping(log: MetricsLog, step: int, values: dict[str, Any]) -> None:
        append(log, step, values)
        if (log.rows[-1]["stage"], step) == (stop_in, _STEPS):
            raise KeyboardInterrupt

    with patch.object(MetricsLog, "append", stopping), suppress(*[KeyboardInterrupt] * bool(stop_in)):
        run_recipe(load_recipe("recipe.yaml"), Path(name), home=Path())


class _Obedient(BaseHTTPRequestHandler):
    """A model that makes the call that the user spells out, and repeats its answer."""

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        message: dict[str, Any] = {"role": "assistant", "content": last["content"]}
        name, _, text = last["content"].partition(" ")
        if last["role"] == "user" and (key := {"commit": "subgoal", "note": "insight"}.get(name)):
            call = {"name": name, "arguments": json.dumps({key: text})}
            message |= {"content": "", "tool_calls": [{"id": "call", "type": "function", "function": call}]}
        body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def _serve(project: Path, log: Path) -> list[str]:
    """One conversation, with feedback on its end. Returns what was said."""
    project.mkdir()
    with HTTPServer(("127.0.0.1", 0), _Obedient) as upstream:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        target = resolve_target(f"http://127.0.0.1:{upstream.server_port}/v1", "obedient")
        with serving.opened(target, (), None, project, log) as service:
            app, messages = build_app(service, None), []
            client = TestClient(app, base_url="http://127.0.0.1/v1", headers={"X-Conversation-Id": "work"})
            for text in _SAID:
                messages.append({"role": "user", "content": text})
                reply = client.post("/chat/completions", json={"messages": messages}).raise_for_status().json()
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            client.post("/feedback", json={"id": reply["id"], "score": 1}).raise_for_status()
        upstream.shutdown()
    (project / ".localrl/.gitignore").rename(project / ".localrl/gitignore")  # It would hide the folder from git.
    return [message["content"] for message in messages]


def _fill(cache: Path) -> None:
    """Writes in the working folder."""
    _model(Path("model"))
    Path("recipe.yaml").write_text(yaml_io.dump(_RECIPE))
    Path("varied.py").write_text(_REWARD)
    with on_the_hub(Path("model"), cache):
        _run("finished")
        for stage in POLICY_STAGES:
            _run(f"stopped-in-{stage}", stage)
    Path("experience").mkdir()
    for store in Path("finished/grpo").glob("experience.*"):
        shutil.copy(store, "experience")
    shutil.copytree(ROOT / "recipes", "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    localrl.init("quickstart", "copied")
    conversation = _serve(Path("project"), Path("log"))
    for pattern in (".lock", ".unfinished", "report.html", "__pycache__"):  # They are made again from the rest.
        for path in list(Path().rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    expected = {"conversation": conversation, "files": digests(Path())}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main() -> None:
    release = ".".join(metadata.version("localrl").split(".")[:2])
    folder = ROOT / "tests/fixtures" / f"release-{release}"
    with tempfile.TemporaryDirectory() as scratch:
        (made := Path(scratch, "made")).mkdir()
        with chdir(made):
            _fill(Path(scratch, "cache"))
        if found := leaks(made):
            sys.exit(f"Nothing was kept, as these name a folder of this machine or a registry: {', '.join(found)}")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(made, folder, symlinks=True)
    sizes = [(folder / name).stat().st_size for name in digests(folder)]
    print(f"{folder.relative_to(ROOT)}: {len(sizes)} files, {sum(sizes) / 1000:.0f} kB")


if __name__ == "__main__":
    main()
