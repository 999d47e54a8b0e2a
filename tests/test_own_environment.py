import pytest

import localrl
from localrl.recipe.loading import load_recipe
from localrl.rollout.expert_agent import ExpertAgent
from localrl.workbench import Workbench
from tests.support.playing import Script, play_one

SAFE = '''
class Environment:
    """Open the safe."""

    def reset(self, seed):
        if seed == 3:
            raise OSError("no safe")
        self.code = seed + 1
        return f"The code is {self.code}."

    def dial(self, code: int):
        """Dial a code.

        Args:
            code: A number.
        """
        self.won = self.code / code == 1
        return "Click."


def reader(opening):
    yield "dial", {"code": int(opening.split()[-1][:-1])}
'''


@pytest.fixture
def bench_of(tmp_path):
    def bench(source=SAFE, *overrides):
        (tmp_path / "safe.py").write_text(source)
        env = f"env={{name: tools, file: {tmp_path / 'safe.py'}, expert: reader, seeds: 10}}"
        return Workbench(load_recipe("quickstart", [env, "eval.tasks.unseen=0", *overrides]))

    return bench


def test_errors_go_back_to_the_model_and_arguments_take_their_types(bench_of):
    episode = play_one(
        bench_of(SAFE, "agent.max_invalid=5").driver, Script("dial 0", "dial one", "kick", "note be gentle", "dial 1")
    )
    assert [turn.valid for turn in episode.turns] == [False, False, False, True, True]
    assert "ZeroDivisionError" in episode.turns[0].observation
    assert episode.turns[1].observation.startswith("code: Input should be a valid integer")
    assert (episode.won, episode.harness_calls) == (True, 1)
    assert episode.system.startswith("Open the safe.")


@pytest.mark.parametrize("actions", ["text", "tools"])
def test_the_expert_plays_and_a_crash_costs_one_episode(bench_of, actions):
    bench = bench_of(SAFE, f"agent.actions={actions}")
    env = bench.driver.rules.env
    assert [task.id for task in env.tasks("seen")] == ["8", "9"]
    jobs = [(task, 0) for task in env.tasks("train")]
    episodes = bench.driver.play(jobs, ExpertAgent(bench.driver.rules), bench.experience)
    assert [episode.ending for episode in episodes] == ["won"] * 3 + ["failed"] + ["won"] * 4


@pytest.mark.parametrize(
    ("source", "override", "cause"),
    [
        (SAFE, "env.factory=Safe", "no class named 'Safe'"),
        (SAFE, "env.expert=null", "Set env.expert or sft.teacher"),
        (SAFE, "eval.tasks.unseen=1", "Set eval.tasks.unseen=0"),
        (SAFE.replace("code: int", "code"), "seed=0", "type hints"),
        (SAFE.replace("def dial", "def recall"), "seed=0", "Rename the method"),
        (SAFE.replace("def dial", "def done"), "seed=0", "ends an episode"),
        (SAFE.replace("def dial", "def Dial"), "seed=0", "Set agent.actions=tools"),
        (SAFE.replace("self, seed", "self"), "seed=0", r"reset\(seed=0\) raised TypeError"),
    ],
)
def test_a_class_that_cannot_work_is_refused_at_once(bench_of, source, override, cause):
    with pytest.raises(localrl.InputError, match=cause):
        bench_of(source, override)
