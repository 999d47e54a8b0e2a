"""Calls of the user's own tools are counted, priced and shown."""

import json
from dataclasses import replace

import pytest

from localrl.cli.comparisons import print_comparison
from localrl.cli.tables import print_scores
from localrl.errors import InputError
from localrl.evaluation.comparison import Cell, compare
from localrl.evaluation.grid import _result
from localrl.evaluation.scores import behaviour
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Action, Tokens, Turn
from localrl.report import curves
from localrl.report.page import RunAnalysis, render
from localrl.report.reading import read_run
from localrl.rewards.combined import Rewards
from tests.support.playing import household_engine
from tests.support.written_runs import ACT, CALL, INVALID, played, score, write_run

search, lookup = Action("search", {"query": "a"}), Action("lookup", {})
SEARCH = Turn({"content": ""}, search, "found")
THREE = Turn({"content": ""}, search, "found", calls=[search, search, lookup])
ANSWER = Turn({"content": "a"}, Action.final("a"), "", tokens=Tokens(0, [1] * 7, [2] * 3))


def scored(episodes, **rewards):
    Rewards(GrpoSettings(rewards=rewards, protect_wins=False)).score([episodes], 1)
    return [episode.reward for episode in episodes]


def test_only_the_calls_of_the_environments_tools_are_counted():
    figures = behaviour(played(1, "won", SEARCH, THREE, CALL, ANSWER) + played(1, "lost", ACT, INVALID))
    assert (figures["tool_calls"], figures["harness_calls"]) == (2, 0.5)
    assert figures["calls_by_name"] == {"lookup": 0.5, "search": 1.5}


def test_each_call_of_a_win_pays_its_own_price_on_its_own_turn():
    won, lost = (played(1, ending, *map(replace, (SEARCH, THREE, CALL, ANSWER)))[0] for ending in ("won", "lost"))
    assert scored([won, lost], tool_cost={"price": 0.01, "prices": {"search": 0.2}}) == pytest.approx([-0.61, 0])
    assert [turn.reward for turn in won.turns] == pytest.approx([-0.2, -0.41, 0, 0])
    assert scored([lost], tool_cost={"price": 0.1, "on_losses": True}) == pytest.approx([-0.4])


def test_a_win_pays_for_its_tokens():
    episodes = [played(1, ending, replace(ANSWER))[0] for ending in ("won", "lost")]
    assert scored(episodes, token_cost={"price": 0.01}) == pytest.approx([-0.1, 0])


@pytest.mark.parametrize(("prices", "cause"), [({"akt": 1}, "no tool 'akt'"), ({"act": -1}, "greater than or equal")])
def test_a_price_that_could_not_apply_is_refused(prices, cause):
    with pytest.raises(InputError, match=cause):
        Rewards(GrpoSettings(rewards={"tool_cost": {"prices": prices}}), household_engine().spec.env)


def test_the_tables_and_the_report_name_the_calls(tmp_path, capsys):
    models = {"sft": played(12, "won", THREE, ANSWER), "grpo": played(12, "won", SEARCH, ANSWER)}
    print_scores({name: {"splits": {"seen": score(episodes)}} for name, episodes in models.items()})
    cells = [
        Cell(name, "own", "seen", "", 1, {str(task): [_result(episode)] for task, episode in enumerate(episodes)})
        for name, episodes in models.items()
    ]
    comparison = compare(cells, {}) | {"path": "here"}
    assert comparison["differences"][0]["tool_calls"]["mean"] == -2
    print_comparison(comparison)
    assert capsys.readouterr().out.count("lookup 1.00, search 2.00") == 2

    write_run(tmp_path, {name: {"seen": episodes} for name, episodes in models.items()})
    steps = [{"format": 1, "stage": "grpo", "step": n} | behaviour(one) for n, one in enumerate(models.values(), 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in steps))
    analysis = RunAnalysis.of(read_run(tmp_path, "run"))
    assert "1.00 tool calls an episode: clearly fewer than SFT's 3.00" in " ".join(analysis.verdict)
    (chart,) = (chart for chart in curves.of_run(analysis.run) if chart.title == "Tool calls, by name")
    assert {series.name for series in chart.series} == {"lookup", "search"}
    page = render([analysis, analysis])
    assert "search 2.00" in page and "<b>3.00</b> calls" in page
