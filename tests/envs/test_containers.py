"""The container back end, in real Podman, on images that the tests make."""

import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import trl

import localrl
from localrl.envs.terminal.container import Containers
from localrl.envs.terminal.engine import Engine, qualified
from localrl.envs.terminal.env import TerminalEnv
from localrl.envs.terminal.jobs import SandboxSpec
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action
from localrl.runs.logs import read_episodes, read_metrics
from tests.support.containers import BASE, call_podman, containers
from tests.support.models import random_model, small_tokenizer
from tests.support.playing import call
from tests.support.terminal import attempt, expert_plays, left_out, terminal_engine, write_task

pytestmark = pytest.mark.slow

SCORES = "echo $((! $?)) > /logs/verifier/reward.txt"
WRITES = "echo hitch > knot.txt"
KNOT = {
    "instruction.md": "Write the word hitch to knot.txt.",
    "environment/Dockerfile": f"FROM {BASE}\nRUN echo hitch > /wanted\nWORKDIR /work\n",
    "tests/test.sh": f"#!/bin/bash\ngrep -qxf /wanted knot.txt\n{SCORES}\n",
    "solution/solve.sh": WRITES,
}


def knot(folder, changes=(), **settings):
    return terminal_engine(write_task(folder, KNOT | dict(changes)), **settings)


@pytest.fixture
def fetch():
    """A command that fetches a test runner from a server of ours."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"grep -qx hitch knot.txt\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"cat < /dev/tcp/127.0.0.1/{server.server_address[1]} > /tmp/runner"
        server.shutdown()


def networked_grader(fetch):
    return {
        "environment/Dockerfile": f"FROM {BASE}\nWORKDIR /work",
        "tests/test.sh": f"{fetch} && sh /tmp/runner\n{SCORES}",
    }


def test_the_tools_work_with_no_python_and_the_image_is_built_once(podman, tmp_path, monkeypatch):
    builds, image = [], Engine.image
    monkeypatch.setattr(Engine, "image", lambda self, source: builds.append(source) or image(self, source))
    monkeypatch.setenv("https_proxy", "http://me:swordfish@127.0.0.1:1")
    engine, text = knot(tmp_path), "it's \\n $HOME `ls` %s é\t!\n\n"
    played = attempt(
        engine,
        call("edit", path="a b/it's.py", new=text),
        call("view", path="a b/it's.py"),
        call("edit", path="a.json", new="{"),
        call("search", pattern="HOME"),
        "command -v python3; env | grep sword; rm -r a*; echo $PWD >&2; exit 3",
        WRITES,
    )
    edit, view, broken, search, shell, _, _ = (turn.observation for turn in played.turns)
    assert played.opening.endswith("You are in /work.\n[files: none]")
    assert (edit, view) == ("[created: a b, a b/it's.py]", f"[a b/it's.py: lines 1-2 of 2]\n{text[:-1]}")
    assert "JSONDecodeError" in broken and search.startswith("[1 matches]")
    assert shell == "[exit 3]\n/work\n[removed: a b, a b/it's.py]"
    assert (played.won, attempt(engine).ending, len(builds), containers()) == (True, "lost", 1, [])


def test_each_limit_ends_its_command_and_leaves_no_process(podman):
    backend = Containers(TerminalSettings(name="terminal", processes=16))
    with closing(backend.open(SandboxSpec(image=BASE, memory_mb=64, file_mb=1, cpus=1), {})) as sandbox:

        def shell(command, seconds=30):
            return sandbox.run(["bash", "-c", command], seconds=seconds)

        assert shell("setsid sleep 999 & trap '' TERM; sleep 999", seconds=0.5).limit == "time"
        assert shell("setsid sleep 999 & echo started").text == "started\n"
        assert "fork" in shell("sh -c 'for i in $(seq 99); do sleep 999 & done'").text
        assert "sleep" not in shell("cat /proc/[0-9]*/comm").text
        flood = shell("yes")
        assert (flood.limit, len(flood.output) < 5 * 2**20) == ("output", True)
        assert shell("all=$(yes | head -c 200M)").status == 137
        assert shell("yes > big; stat -c %s big").text.endswith(f"{2**20}\n")
        shell("kill -9 -1; kill 1; kill -INT 1; kill 0")
        assert sandbox.run(["cat"], bytes(range(256))).output == bytes(range(256))


def test_the_grader_has_a_network_and_the_agent_only_if_asked_and_allowed(podman, tmp_path, fetch):
    def played(toml, **settings):
        return attempt(knot(tmp_path, networked_grader(fetch) | {"task.toml": toml}, **settings), fetch, WRITES)

    asks = "environment.network_mode = 'public'"
    episodes = [played("", allow_network=True), played(asks), played(asks, allow_network=True)]
    assert [(one.won, one.turns[0].observation[:8]) for one in episodes] == [(1, "[exit 1]")] * 2 + [(1, "[exit 0]")]
    assert "solution does not pass" in played("verifier.network_mode = 'no-network'").error


def test_a_proxys_password_reaches_a_build_and_the_tests_only_if_allowed(podman, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("https_proxy", "http://me:swordfish@127.0.0.1:1")
    for allowed in (False, True):
        changes = {
            "environment/Dockerfile": f"FROM {BASE}\nRUN echo {allowed} $https_proxy > /built",
            "tests/test.sh": "cat /built; echo $https_proxy",
            "solution/solve.sh": None,
        }
        played = attempt(knot(tmp_path / str(allowed), changes, allow_network=allowed))
        assert (played.ending, played.reason.count("swordfish")) == ("lost", 2 * allowed)
        assert ("env.allow_network" in capsys.readouterr().err) != allowed


def test_work_elsewhere_reaches_the_tests_where_the_solution_needs_that(podman, tmp_path):
    solve = "echo on > /etc/knot; rm -r /old; echo true > /usr/bin/tie; chmod 751 /usr/bin/tie; chown 7 /etc/knot"
    changes = {
        "environment/Dockerfile": f"FROM {BASE}\nRUN mkdir -p /old/deep; touch /old/deep/file",
        "tests/test.sh": f"[ $(stat -c %u /etc/knot) = 7 ] && [ ! -e /old ] && tie && [ ! -e /usr/bin/x ]\n{SCORES}",
        "solution/solve.sh": solve,
    }
    played = attempt(knot(tmp_path, changes), "ls *; touch /usr/bin/x", solve)
    assert (played.won, played.opening[-13:]) == (True, "You are in /.")


def test_users_variables_and_an_image_by_name(podman, tmp_path):
    changes = {
        "task.toml": f"environment = {{docker_image = '{BASE}', workdir = '/new/place', env = {{A = 'a b'}}}}\n"
        "agent.user = 1234\nverifier = {user = 0, env = {B = 'b'}}",
        "environment/Dockerfile": None,
        "tests/test.sh": f'[ "$EUID $A $B" = "0 a b b" ] && [ ! -e calc.py ] && [ -e test_visible.py ]\n{SCORES}',
        "solution/solve.sh": "rm calc.py",
    }
    engine = knot(tmp_path, changes)
    played = attempt(engine, "echo $EUID $PWD $A $B; find / -name none 2>/dev/null; rm calc.py")
    assert (played.won, played.turns[0].observation) == (True, "[exit 0]\n1234 /new/place a b\n[removed: calc.py]")
    assert attempt(engine, "cat /tests/test.sh").flagged


def test_a_work_folder_that_was_made_anew_has_lost_its_old_files(podman, tmp_path):
    changes = {
        "environment/Dockerfile": f"FROM {BASE}\nWORKDIR /work\nRUN mkdir a b; touch old a/old b/old",
        "tests/test.sh": f'[ "$(echo * a/*)" = "a b a/new" ] && [ -f b ]\n{SCORES}',
        "solution/solve.sh": "rm -r old a/old b; touch a/new b",
    }
    assert attempt(knot(tmp_path, changes), "cd /; rm -r work; mkdir -p work/a; touch work/a/new work/b").won


def test_what_the_agent_breaks_is_a_loss_and_an_outage_is_not(podman, tmp_path, monkeypatch):
    engine = knot(tmp_path, disk_mb=1)
    for command in ("rm -rf /usr/bin /lib*", "rm /bin/tar", "for n in a b c; do yes | head -c 600K > $n; done"):
        assert attempt(engine, f"{WRITES}; {command}", "ls").ending == "lost"
    with closing(engine.spec.env.start(engine.spec.env.tasks("train")[0])) as session:
        call_podman("kill", *containers())
        assert session.step(Action("shell", {"command": WRITES})).done
        assert session.finish(None).reason.startswith("It broke its sandbox")
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "missing"))
    assert attempt(engine, WRITES).failed
    monkeypatch.undo()
    assert containers() == []


def test_an_image_that_cannot_be_used_leaves_out_its_task_alone(podman, tmp_path):
    lines = {
        "broken": ("RUN echo no such knot >&2; exit 1", "podman build failed: no such knot"),
        "server": ('ENTRYPOINT ["sleep"]', "ENTRYPOINT"),
        "volume": ("VOLUME /data", "VOLUME"),
        "bare": ("RUN rm /bin/tar", "The image has no tar"),
    }
    for name, (line, _) in lines.items():
        write_task(tmp_path / "set" / name, KNOT | {"environment/Dockerfile": f"FROM {BASE}\n{line}"})
    write_task(
        tmp_path / "set/online", KNOT | {"task.toml": "environment.allow_internet = true", "solution/solve.sh": None}
    )
    write_task(tmp_path / "set/sound", KNOT)
    reasons = left_out(terminal_engine(tmp_path / "set"))
    assert "env.allow_network" in reasons.pop("set/online")
    assert {name: lines[name[4:]][1] in reason for name, reason in reasons.items()} == {f"set/{n}": 1 for n in lines}


HOLDS_TWO = """
import sys
from localrl.envs.terminal.container import *
backend = Containers(TerminalSettings(name="terminal"))
idle, frozen = (backend.open(SandboxSpec(image=sys.argv[1]), {}) for _ in range(2))
print(idle._process.pid, frozen._name, flush=True)
idle.run(["sleep", "999"], seconds=999)
"""


def test_a_killed_runs_containers_end_and_the_next_run_removes_any_that_could_not(podman):
    with closing(Containers(TerminalSettings(name="terminal")).open(SandboxSpec(image=BASE), {})) as ours:
        with subprocess.Popen([sys.executable, "-c", HOLDS_TWO, BASE], stdout=subprocess.PIPE, text=True) as run:
            client, frozen = run.stdout.readline().split()
            client = psutil.Process(int(client))
            call_podman("kill", "--signal", "STOP", frozen)
            run.kill()
        client.wait(60)
        assert len(containers()) == 2
        assert len(Engine().containers()) == 1
        assert ours.run(["true"]).ok
    assert containers() == []


def test_with_no_engine_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(localrl.InputError, match=r"Install Podman .* or Docker"):
        knot(tmp_path)


STAND_IN = """#!/bin/bash
echo "$*" >> {log}
[[ $* = *--cpus* ]] && {{ echo "NanoCPUs can not be set, as your kernel does not support CPU CFS" >&2; exit 125; }}
PATH={path} exec podman "$@"
"""


def test_dockers_command_line_against_a_stand_in(podman, tmp_path, monkeypatch, capsys):
    """The stand-in hands each call to Podman. No Docker engine runs."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/docker").write_text(STAND_IN.format(log=tmp_path / "log", path=os.environ["PATH"]))
    (tmp_path / "bin/docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert shutil.which("podman") is None and str(podman) in os.environ["DOCKER_HOST"]
    engine = knot(tmp_path / "task", {"task.toml": "environment.cpus = 1"})
    assert expert_plays(engine, engine.spec.env.tasks("train"))[0].won
    calls = (tmp_path / "log").read_text()
    assert "--network none" in calls and "--pull never" in calls
    assert not any(option in calls for option in ("--http-proxy", "--format docker", "--pid private"))
    assert "Containers get all the CPUs" in capsys.readouterr().err


def test_a_name_with_no_registry_is_docker_hubs():
    names = ["debian:12", "me/mine", "ghcr.io/a/b", "localhost/a", "host:5000/a"]
    assert list(map(qualified, names)) == ["docker.io/debian:12", "docker.io/me/mine", *names[2:]]


def test_both_shapes_of_task_go_through_sft_grpo_and_evaluation(podman, tmp_path, fetch):
    for folder in ("train", "test"):
        write_task(tmp_path / folder / "run-line", KNOT)
        write_task(tmp_path / folder / "networked-grader", KNOT | networked_grader(fetch))
    recipe = knot_recipe(tmp_path, tmp_path / "train", tmp_path / "test")
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    folder = Path(localrl.run(tmp_path / "recipe.yaml", out=tmp_path / "run")["path"])
    (step,) = [row for row in read_metrics(folder / "metrics.jsonl") if row["stage"] == "grpo"]
    assert (step["episodes"], step["failed"]) == (4, 0)
    played = {path.stem: read_episodes(path) for path in (folder / "episodes").glob("*.jsonl")}
    wins = {name: {one.task.id.partition("/")[2] for one in episodes if one.won} for name, episodes in played.items()}
    both = {"run-line", "networked-grader"}
    assert wins == {"demonstrations-000001": both, "grpo-000001": both, "eval-base": set(), "eval-grpo": both}
    assert containers() == []


def knot_recipe(folder, tasks, unseen):
    """A tiny random model, which SFT teaches the one command."""
    template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    reply = json.dumps({"name": "shell", "arguments": {"command": WRITES}})
    tokenizer = small_tokenizer([template, TerminalEnv.instructions, *[f"{KNOT['instruction.md']} {reply} Done."] * 9])
    tokenizer.chat_template = template
    model = random_model("qwen3", tokenizer)
    model.model.norm.weight.data.fill_(4)  # So that a model this narrow can be sure of a token.
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    env = {"tasks": str(tasks), "unseen_tasks": str(unseen), "held_out": 0, "max_steps": 2}
    return {
        "model": {"name": str(folder / "model"), "precision": "float32", "quantization": "none", "max_length": 1024},
        "env": {"name": "terminal", "withheld": ["view", "search", "edit"]} | env,
        "harness": {"mode": "off"},
        "agent": {"max_reply_tokens": 80, "thinking": False},
        "sft": {"demonstrations": 2, "epochs": 100, "batch_size": 1, "accumulation": 1, "learning_rate": 1e-2},
        "grpo": {"steps": 1, "tasks_per_step": 2, "group_size": 2, "validate_every": 0, "rewards": ["success"]},
        "eval": {"tasks": 2, "temperature": 0, "models": ["base", "grpo"]},
    }
