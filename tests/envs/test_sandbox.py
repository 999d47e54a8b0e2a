"""Isolation and limits, against files and a loopback server of the tests' own."""

import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from localrl.envs.terminal import bubblewrap, confinement
from localrl.envs.terminal.bubblewrap import Bubblewrap
from localrl.envs.terminal.jobs import SandboxSpec
from localrl.recipe.environments import TerminalSettings
from tests.support.terminal import attempt, needs_bubblewrap, terminal_engine, write_task

pytestmark = needs_bubblewrap
LIMITS = {"memory_mb": 128, "disk_mb": 8, "processes": 16}


@pytest.fixture(params=["best", "user namespace", "old bubblewrap"])
def box(request, monkeypatch):
    if request.param != "best":  # As anyone but root has it.
        monkeypatch.setattr(confinement.os, "geteuid", lambda: 1000)
    if request.param == "old bubblewrap":
        monkeypatch.setattr(confinement, "_options", lambda program: [])
    monkeypatch.setenv("SECRET_OF_THE_TEST", "swordfish")
    with closing(Bubblewrap(TerminalSettings(name="terminal", **LIMITS)).open(SandboxSpec(), {})) as opened:
        yield lambda command, seconds=30: opened.run(["bash", "-c", command], seconds=seconds)


def running(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


def test_files_secrets_and_the_network_are_out_of_reach(box, tmp_path):
    (tmp_path / "secret").write_text("swordfish")
    with socket.create_server(("127.0.0.1", 0)) as server:
        knock = f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in box(knock).text
        assert subprocess.run(["bash", "-c", knock]).returncode == 0
    assert "swordfish" not in box(f"cat {tmp_path}/secret /proc/*/environ; env").text
    box(f"mkdir -p {tmp_path}; echo changed > {tmp_path}/secret")
    assert (tmp_path / "secret").read_text() == "swordfish"
    assert box("ls -A ~; [ ! -w /usr/bin ] && [ ! -e /proc/1/fd/1 ] && kill -9 1 && echo alive").text == "alive\n"
    assert box("pytest --version").ok


@pytest.mark.slow
def test_each_limit_ends_its_command_and_leaves_no_process(box):
    mark = str(time.monotonic_ns())
    assert box(f"setsid sleep {mark} & (trap '' TERM; while :; do :; done)", seconds=0.5).limit == "time"
    assert box(f"nohup sleep {mark} >/dev/null 2>&1 & echo started").text == "started\n"
    assert box(f"for i in $(seq 200); do sleep {mark} & done; wait").limit == "process"
    assert not running(mark)
    flood = box("yes")
    assert (flood.limit, len(flood.output) < 5 * 2**20) == ("output", True)
    assert "MemoryError" in box("python -c 'bytearray(2**28)'").text
    hog = "python -c 'import time; x = b\"x\" * 70_000_000; time.sleep(99)'"
    assert box(f"{hog} & {hog} & wait").limit == "memory"
    filled = box("for i in $(seq 99); do head -c 4M /dev/zero > $i || exit; sleep 0.05; done")
    assert filled.limit == "disk" or "No space left" in filled.text
    assert box("rm *").ok


@pytest.mark.slow
def test_a_killed_run_leaves_no_process():
    mark = str(time.monotonic_ns())
    program = (
        "from localrl.envs.terminal.bubblewrap import *\n"
        f"Bubblewrap(TerminalSettings(name='terminal')).open(SandboxSpec(), {{}})"
        f".run(['sleep', '{mark}'], seconds=999)"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as run:
        while not running(mark):
            assert run.poll() is None
            time.sleep(0.05)
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    psutil.wait_procs(running(mark), timeout=60)
    assert not running(mark)
    assert len(family) == 3


def test_tasks_that_lie_among_the_packages_are_covered(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    (tmp_path / "library.py").touch()
    monkeypatch.setattr(confinement, "_packages", lambda: [str(tmp_path)])
    episode = attempt(terminal_engine(write_task(tmp_path / "task")), "find /localrl/packages -type f")
    assert episode.turns[0].observation == "[exit 0]\n/localrl/packages/0/library.py"


@pytest.mark.slow
def test_floods_and_endless_tests_are_losses_and_not_failures(tmp_path):
    engine = terminal_engine(write_task(tmp_path, {"task.toml": ""}), test_seconds=2, output_chars=200)
    episode = attempt(engine, "yes", "echo 'while True: pass' > calc.py")
    assert len(episode.turns[0].observation) < 300
    assert "characters left out" in episode.turns[0].observation
    assert (episode.ending, episode.reason) == ("lost", "The tests were stopped at their time limit.")


def test_a_sandbox_that_cannot_start_is_explained(monkeypatch):
    monkeypatch.setattr(confinement, "_UNSHARED", ("--no-such-option",))
    with pytest.raises(bubblewrap.InputError, match=r"Unknown option.*unsafe-none"):
        terminal_engine()
