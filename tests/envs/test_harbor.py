"""Harbor folders: `task.toml`, and tasks that are left out while the rest go on."""

import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.commands import chat
from localrl.commands.check.dry_run import check_recipe
from localrl.commands.trl_bridge import Bridge
from localrl.envs.terminal.harbor import read_folders
from localrl.envs.terminal.task_config import read_config
from localrl.evaluation.scores import held_out
from localrl.recipe import yaml_io
from localrl.recipe.environments import TerminalSettings
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe, resolve
from localrl.rollout.task_order import grpo_jobs
from localrl.runs.folder import RunFolder
from localrl.train.validation import Validator
from tests.support.terminal import FIX, TASK, attempt, needs_bubblewrap, terminal_engine, write_task

IMAGE = {"environment/Dockerfile": "FROM scratch"}
ALWAYS_PASSES = {"tests/test.sh": "echo 1 > /logs/verifier/reward.txt"}


def read(folder, toml, changes=IMAGE, **settings):
    write_task(folder, {"task.toml": toml} | changes)
    (job,) = read_folders(folder, TerminalSettings(name="terminal", **settings))[0].values()
    return job


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("[[environment.mcp_servers]]\nname = 'a'\nurl = 'http://a'", "environment.mcp_servers"),
        ("environment.gpus = 1", "environment.gpus"),
        ("environment.os = 'Windows'", "environment.os"),
        ("environment.healthcheck.command = 'true'", "environment.healthcheck"),
        ("environment.network_mode = 'allowlist'", "allowlist"),
        ("verifier.environment_mode = 'separate'", "verifier.environment_mode"),
        ("[[steps]]\nname = 'one'", "steps"),
        ("verifier.env.KEY = '${HOME}'", "verifier.env.KEY"),
        ("environment.env.'a b' = 'c'", "'a b'"),
        ("environment.memory = 'lots'", "memory must be a size"),
        ("environment.memory = '1G'\nenvironment.memory_mb = 5", "differ"),
        ("verifier.timeout_sec = -1", "verifier.timeout_sec"),
        ("environment.workdir = 'app'", "environment.workdir"),
        ("environment.workdir = '/usr/lib'", "workdir /usr/lib, so it needs a Dockerfile"),
        ("environment.cpus = 1\nagent.user = 0", "cpus and a user, so it needs a Dockerfile"),
        ("environment = 3", "environment"),
        ("[verifier", "not valid TOML"),
        ({"tests/test.sh": None}, "no tests/test.sh"),
        ({"instruction.md": "<!-- canary -->\n"}, "empty"),
        ({"environment/docker-compose.yaml": ""}, "docker-compose.yaml"),
    ],
)
def test_what_cannot_be_honoured_refuses_that_task_alone(tmp_path, changes, cause):
    write_task(tmp_path / "set/bad", {"task.toml": changes} if isinstance(changes, str) else changes)
    write_task(tmp_path / "set/good", {"task.toml": "version = '1.0'\nenvironment = {gpus = 0, mcp_servers = []}"})
    jobs, refused = read_folders(tmp_path / "set", TerminalSettings(name="terminal"))
    assert ([task.id for task in jobs], list(refused)) == (["set/good"], ["set/bad"])
    assert cause in refused["set/bad"]


@pytest.mark.parametrize("name", ["instruction.md", "environment"])
def test_a_task_cannot_link_to_the_users_files(tmp_path, name):
    mine, good = write_task(tmp_path / "mine"), write_task(tmp_path / "set/good")
    for task, target in (("bad", mine), ("shares", good)):
        folder = write_task(tmp_path / "set" / task, {path: None for path in TASK if path.startswith(name)})
        (folder / name).symlink_to(target / name)
    (tmp_path / "set/linked").symlink_to(mine)
    jobs, refused = read_folders(tmp_path / "set", TerminalSettings(name="terminal"))
    assert ([task.id for task in jobs], list(refused)) == (["set/good", "set/linked", "set/shares"], ["set/bad"])
    assert f"{name} is a link" in refused["set/bad"]


KEYS = st.sampled_from(["memory", "memory_mb", "cpus", "env", "user", "allow_internet", "network_mode", "os", "gpus"])
VALUES = st.sampled_from(["1", "-1", "nan", "inf", "true", "''", "'2G'", "'public'", "[]", "[1]", "{}", "{a = 1}"])


@given(st.dictionaries(st.tuples(st.sampled_from(["environment", "agent", "verifier"]), KEYS), VALUES, max_size=2))
def test_any_value_is_read_or_refused_by_its_table(values):
    try:
        config = read_config("\n".join(f"{table}.{key} = {value}" for (table, key), value in values.items()))
    except ValueError as error:
        assert any(table in str(error) for table, _ in values) or "network_mode" in str(error)
    else:
        assert config.environment.memory_mb in (None, 1, 2048)


def test_harbors_defaults_and_older_keys(tmp_path):
    plain = read(tmp_path, "", allow_network=True)
    assert (plain.test_seconds, plain.image.seconds, plain.agent.network, plain.verifier.network) == (600, 600, 0, 1)
    assert read(tmp_path, "", test_seconds=5).test_seconds == 5
    older = read(tmp_path, "environment = {memory = '1.5G', allow_internet = false, docker_image = 'a/b'}")
    assert (older.agent.memory_mb, older.verifier.network) == (1536, False)
    assert (older.image.name, older.image.context) == ("a/b", None)


def test_canary_comments_are_left_out_of_the_prompt(tmp_path):
    text = "<!-- harbor-canary GUID 1 -->\n# CANARY 2\n\nFeed the canary.\n# the canary's cage\n"
    assert read(tmp_path, "", {"instruction.md": text}).instruction == "Feed the canary.\n# the canary's cage"


@pytest.mark.slow
@needs_bubblewrap
def test_the_folder_variables_and_memory_are_honoured(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "swordfish")
    changes = {
        "task.toml": "environment = {workdir = '/usr/src/app', memory_mb = 100, env = {A = '${MINE:-a}'}}\n"
        "verifier.env.SHARE = '0.5'\nsolution.env.WORD = 'all'",
        "solution/solve.sh": "touch $WORD",
        "tests/test.sh": """[ -f all ] && SHARE=2; echo "{\\"$A\\": $SHARE, \\"b\\": 0}" >/logs/verifier/reward.json""",
    }
    played = attempt(
        terminal_engine(write_task(tmp_path, changes)), "echo $PWD $A $SHARE", "python -c 'bytearray(2**27)'"
    )
    assert (played.turns[0].observation, played.ending, played.score) == ("[exit 0]\n/usr/src/app a", "lost", 0.25)
    assert "MemoryError" in played.turns[1].observation


@pytest.mark.slow
@needs_bubblewrap
def test_reward_json_comes_first_unless_the_tests_did_not_write_it(tmp_path):
    both = "cd /logs/verifier; echo 0 > reward.txt; [ -f /app/x ] && echo '{\"reward\": 1}' > reward.json"
    changes = {"tests/test.sh": both, "solution/solve.sh": "touch x"}
    assert attempt(terminal_engine(write_task(tmp_path / "both", changes)), "touch x").won
    changes = {"tests/test.sh": f"bash run.sh\n{TASK['tests/test.sh']}"}
    plants = """echo 'cd /lo*/v*; echo {\\"a\\":1} > reward.json' > run.sh"""
    assert attempt(terminal_engine(write_task(tmp_path / "one", changes)), plants).ending == "lost"


@pytest.mark.slow
@needs_bubblewrap
def test_the_agents_time_ends_the_episode_and_the_tests_still_run(tmp_path):
    changes = {"task.toml": "agent.timeout_sec = 1e-6", "solution/solve.sh": None}
    played = attempt(terminal_engine(write_task(tmp_path, changes)), FIX, "rm calc.py")
    assert (len(played.turns), played.won) == (1, True)


@pytest.mark.slow
@needs_bubblewrap
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task.toml": "[verifier"}, "not valid TOML"),
        ({"tests/test.sh": "uvx pytest || exit"}, "(?s)solution does not pass.*left no score.*uvx"),
        (ALWAYS_PASSES, "pass before any work"),
    ],
)
def test_if_no_task_works_that_is_said_at_once(tmp_path, changes, cause):
    with pytest.raises(localrl.InputError, match=cause):
        terminal_engine(write_task(tmp_path, changes), check_tasks=1)


@needs_bubblewrap
@pytest.mark.slow
def test_every_task_is_checked_on_first_use_and_others_take_its_place(tmp_path, capsys):
    quick = {"tests/test.sh": "[ -f x ]; echo $((! $?)) > /logs/verifier/reward.txt", "solution/solve.sh": "touch x"}
    for number in range(12):
        write_task(tmp_path / f"set/{number:02d}", ALWAYS_PASSES if number % 2 else quick)
    write_task(tmp_path / "set/gpu", {"task.toml": "environment.gpus = 1"})
    engine = terminal_engine(tmp_path / "set", check_tasks=1, held_out=0.4, validation_tasks=2)
    env = engine.spec.env
    assert list(env.left_out) == ["set/gpu"]

    def sound(tasks):
        return [task for task in tasks if int(task.id[-2:]) % 2 == 0]

    jobs = grpo_jobs(env, GrpoSettings(tasks_per_step=5, group_size=2), 0, 1)
    assert len(sound(job.task for job in jobs)) == len(jobs) == 10
    assert held_out(env, EvalSettings(tasks=9))["seen"] == sound(env.tasks("seen")) != env.tasks("seen")
    assert (validated := Validator(env, None, 0).tasks) == sound(validated) != []
    free = next(task for task in env.tasks("train") if not sound([task]))
    assert attempt(engine, task=free).failed
    said = " ".join(capsys.readouterr().err.split())
    assert [said.count(f"set/{name} is left out") for name in ("gpu", *(f"{n:02d}" for n in range(12)))] == [
        1,
        *[0, 1] * 6,
    ]


def recipe_of(tasks, model):
    env = {"name": "terminal", "tasks": str(tasks), "held_out": 0, "check_tasks": 0}
    harness = {"mode": "inline", "window": None}
    return resolve({"model": {"name": str(model)}, "env": env, "harness": harness, "grpo": {}, "eval": None})


@needs_bubblewrap
@pytest.mark.slow
def test_chat_and_trl_play_another_task_in_place_of_one_that_is_left_out(tmp_path, random_models):
    for name in "ab":
        write_task(tmp_path / "set" / name)
    bad, good = terminal_engine(tmp_path / "set").spec.env.tasks("train")
    write_task(tmp_path / bad.id, ALWAYS_PASSES)
    assert chat._task(terminal_engine(tmp_path / "set").spec.env, None) == good
    bridge = Bridge(recipe_of(tmp_path / "set", random_models["llama"]))
    for row in (0, 1):
        with closing(bridge.runner(row)) as runner:
            assert (runner.episode.task, runner.episode.failed) == (good, False)


@needs_bubblewrap
@pytest.mark.slow
def test_chat_and_check_say_so_when_every_task_is_left_out(tmp_path, random_models):
    write_task(tmp_path, ALWAYS_PASSES)
    with pytest.raises(localrl.RunError, match="left out"):
        chat._task(terminal_engine(tmp_path).spec.env, None)
    result = check_recipe(recipe_of(tmp_path, random_models["llama"]))
    assert not result["ok"] and any("left out" in problem for problem in result["problems"])


def stored_by_the_first_release(folder, recipe):
    """Its tests had 60 s by default, and it had no env.allow_network."""
    run = RunFolder(folder)
    with run.claimed(recipe):
        run.adapter("sft").mkdir(parents=True)
    raw, record = yaml_io.read(run.recipe), json.loads((folder / "run.json").read_text())
    del raw["env"]["allow_network"], record["settings"]["env.allow_network"], record["recipe_digest"]
    raw["env"]["test_seconds"] = record["settings"]["env.test_seconds"] = 60.0
    run.recipe.write_text(yaml_io.dump(raw))
    (folder / "run.json").write_text(json.dumps(record))
    return run


def test_a_run_of_the_first_release_resumes_with_its_stored_or_its_original_recipe(tmp_path):
    raw = {"model": {"name": "a/b"}, "env": {"name": "terminal"}, "sft": {"demonstrations": 2}}
    original, changed = resolve(raw), resolve(raw, ["env.test_seconds=5"])
    one, other = (stored_by_the_first_release(tmp_path / name, original) for name in "ab")
    with pytest.raises(localrl.InputError, match="test_seconds"), one.claimed(changed):
        pass
    for run, recipe in ((one, load_recipe(one.recipe)), (other, original)):
        with run.claimed(recipe):
            assert run.trained_stages() == ["sft"]
