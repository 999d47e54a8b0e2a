"""Choosing among candidates, with scripted policies and verifiers."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl.chat.tool_calls import assistant_message
from localrl.envs.household import world
from localrl.envs.household.expert import rate
from localrl.evaluation.agreement import Judged, agreement
from localrl.harness.experience import Experience
from localrl.harness.verifier import tournament
from localrl.harness.verifier.questions import Question
from localrl.records import Action, Choice, Duel
from localrl.rollout.agents.expert import ExpertVerifier
from localrl.rollout.requests import Completion, CompletionError
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.search.attempts import attempt
from tests.support.playing import Answering, Script, episode, household_engine, play_one, told_tasks

METHODS = ("listwise", "pointwise", "pairs", "pivots")
GOING = [f"go {place}" for place in (*world.PLACES, *world.APPLIANCES.values())]
WAYS = {}


def verifying(verifier=None, max_steps=8, attempts=None, **verify):
    engine = household_engine(harness={"verify": verify, "attempts": attempts}, max_steps=max_steps)
    return engine.under(engine.spec.harness, {"verifier": lambda: verifier} if verifier else {})


def noisy(request):
    """It knows the way, and goes somewhere else at 4 steps in 10."""
    errand, rng = world.Errand.read(request.episode.opening), Random(request.seed)
    options = [*GOING, f"take {errand.item}", f"{errand.kind} {errand.item}"]
    if rng.random() < 0.4:
        return rng.choice(GOING)
    if (state := (request.episode.opening, *(turn.observation for turn in request.episode.turns))) not in WAYS:
        WAYS[state] = max(options, key=lambda line: rate(request.episode, Action.command(line)))
    return WAYS[state]


def at_random(request):
    rng = Random(request.seed)
    return request.question.answer([rng.randrange(10) for _ in request.question.candidates])


def in_turn(*lines):
    """A policy whose candidates are these."""
    remaining = iter(lines)
    return Answering(lambda request: next(remaining))


def prefers(line):
    return Answering(
        lambda request: request.question.answer([9 * (a.text == line) for a in request.question.candidates])
    )


def success(engine):
    jobs = [EpisodeJob(task, seed) for seed, task in enumerate(told_tasks(engine))]
    return fmean(e.won for e in attempt(engine, jobs, Answering(noisy), Experience(), lambda episode: None))


@pytest.mark.slow
@pytest.mark.parametrize("reasoning", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_a_perfect_verifier_raises_success_and_a_random_one_does_not(method, reasoning):
    alone = success(verifying(candidates=1))
    assert 0.2 < alone < 0.7
    assert success(verifying(ExpertVerifier(rate), method=method, reasoning=reasoning)) > 0.97
    assert success(verifying(Answering(at_random), method=method, reasoning=reasoning)) <= alone


@pytest.mark.parametrize("method", METHODS)
def test_calls_are_counted_and_only_the_winner_reaches_the_environment(method, monkeypatch):
    stepped, step = [], world.House.step
    monkeypatch.setattr(
        world.House, "step", lambda session, action: stepped.append(action.text) or step(session, action)
    )
    for wanted in GOING[:8]:
        verifier = prefers(wanted)
        played = play_one(verifying(verifier, max_steps=1, method=method), in_turn(*GOING[:8]))
        calls = len(verifier.requests)
        assert (
            22 <= calls <= 25 if method == "pivots" else calls == {"listwise": 1, "pointwise": 8, "pairs": 28}[method]
        )
        assert played.extra["verifier_calls"] == played.turns[0].choice.calls == calls
    assert stepped == GOING[:8]


def test_duplicates_are_merged_and_replies_with_no_action_dropped():
    verifier, cut = prefers("go bed"), Completion(assistant_message("go sofa"), cut_off=True)
    lines = ["", cut, "go desk", "Go  desk.", "Because.\nAction: go desk", "go bed", "go bed", "go desk"]
    (turn,) = play_one(verifying(verifier, max_steps=1, method="pairs"), in_turn(*lines)).turns
    assert ([action.text for action in turn.choice.candidates], len(verifier.requests)) == (["go desk", "go bed"], 1)
    assert turn.action.text == "go bed"

    (turn,) = play_one(verifying(verifier, max_steps=1, candidates=2), in_turn("go desk", "go desk")).turns
    assert (turn.action.text, len(verifier.requests)) == ("go desk", 1)
    (turn,) = play_one(verifying(verifier, max_steps=1, candidates=2), in_turn("", "")).turns
    assert not turn.valid


def test_the_verifier_sees_the_task_and_the_results_but_no_reasoning():
    def thinking(request):
        line = f"A secret plan.\nAction: {Random(request.seed).choice(GOING)}"
        return Completion(assistant_message(line, reasoning="a secret thought"))

    verifier = Answering(at_random)
    played = play_one(verifying(verifier, max_steps=2), Answering(thinking))
    seen = str([request.messages for request in verifier.requests])
    assert "secret" not in seen and played.opening in seen and played.turns[0].observation in seen
    assert "Do the errand" in seen and "Reply with one command" not in seen


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "verdict",
    [
        "It depends.",
        "Best=Z Score=10 A=3 B=12",
        Completion(assistant_message("Best=B Score=9 A=0 B=9, but"), cut_off=True),
        CompletionError("failed", "down"),
    ],
)
def test_unreadable_verdicts_are_counted_and_the_usual_reply_stands(method, verdict):
    played = play_one(verifying(Answering(lambda request: verdict), max_steps=1, method=method), in_turn(*GOING[:8]))
    assert played.turns[0].action.text == GOING[0]
    assert played.extra["unreadable"] == played.extra["verifier_calls"] > 0


def test_an_episode_that_an_outage_touched_is_not_scored():
    engine = verifying(Answering(lambda request: CompletionError("failed", "down")))
    (played,) = attempt(
        engine, [EpisodeJob(told_tasks(engine)[0], 0)], Answering(noisy), Experience(), lambda episode: None
    )
    assert played.failed and played.turns


def test_a_question_that_is_too_long_is_asked_again_with_less():
    def short_sighted(request):
        return CompletionError("out_of_context") if len(request.messages[1]["content"]) > 900 else at_random(request)

    played = play_one(
        verifying(Answering(short_sighted), max_steps=1, candidates=2), in_turn("go " + "a" * 5000, "go bed")
    )
    assert played.extra == {"verifier_calls": 1}


def test_the_first_candidate_is_the_reply_that_there_would_have_been():
    alone, verified = Answering(noisy), Answering(noisy)
    play_one(household_engine(max_steps=1), alone)
    play_one(verifying(Answering(at_random), max_steps=1, temperature=0.7), verified)
    assert [(request.seed, request.temperature) for request in verified.requests[:1]] == [
        (alone.requests[0].seed, None)
    ]
    assert len({request.seed for request in verified.requests}) == 8 and {
        request.temperature for request in verified.requests[1:]
    } == {0.7}


@pytest.mark.parametrize(("reversible", "counts"), [([], [1, 1, 1, 8]), (["Heat"], [1, 1, 1, 1])])
def test_it_can_be_limited_to_what_cannot_be_undone(reversible, counts):
    script = Script("go bed", "recall mug", "", "heat mug")
    play_one(verifying(Answering(at_random), max_steps=4, only_irreversible=True, reversible=reversible), script)
    assert list(Counter(request.seed for request in script.requests).values()) == [1] * sum(counts)
    assert list(Counter(len(request.messages) for request in script.requests).values()) == counts


@pytest.mark.parametrize("method", ["listwise", "pairs", "pivots"])
def test_a_verifier_that_always_says_a_favours_no_candidate(method):
    engine = verifying(Answering(lambda request: "A"), max_steps=1, candidates=2, method=method, reasoning=False)
    policy = Answering(lambda request: "go bed" if request.temperature else "go desk")
    episodes = engine.play(
        [(task, seed) for seed, task in enumerate(engine.spec.env.tasks("train"))], policy, Experience()
    )
    assert fmean(e.turns[0].choice.chosen for e in episodes) == pytest.approx(0.5, abs=0.08)


@given(st.sets(st.sampled_from(list(combinations(range(9), 2)))))
def test_each_candidate_is_first_as_often_as_second(pairs):
    turned = tournament.balanced(sorted(pairs))
    assert sorted(map(sorted, turned)) == sorted(map(list, pairs))
    firsts, seconds = (Counter(pair[side] for pair in turned) for side in (0, 1))
    assert all(abs(firsts[member] - seconds[member]) <= 1 for member in range(9))


@given(st.permutations(range(8)), st.sets(st.integers(0, 7), min_size=4, max_size=4))
def test_pivots_meet_everyone_once_in_at_most_25_duels(order, pivots):
    ring = tournament.ring(order)
    pairs = [*ring, *tournament.against_pivots(order, list(pivots), [Duel(*pair, None) for pair in ring])]
    assert len(pairs) == len(set(map(frozenset, pairs))) <= 25
    assert all(sum(pivot in pair for pair in pairs) == 7 for pivot in pivots)


def test_a_wide_win_counts_for_more_than_a_narrow_one():
    duels = [Duel(0, 1, (5, 4)), Duel(1, 2, (9, 0)), Duel(2, 0, (4, 5)), Duel(0, 3, None)]
    assert tournament.win_rates(4, duels) == pytest.approx([10 / 18, (8 / 18 + 1) / 2, 4 / 18, 0.5])


@pytest.mark.parametrize(
    ("form", "reasoning", "text", "scores"),
    [
        ("duel", True, "At first A=1 B=2, but no.\n**A = 7.5**, **B: 3**.", (7.5, 3)),
        ("duel", True, "A=7/10 B=3/10", None),
        ("duel", True, "A=-1 B=3", None),
        ("duel", True, "A=1 B=10", None),
        ("duel", False, " B", (0, 9)),
        ("duel", False, "Both", None),
        ("duel", False, "C", None),
        ("list", True, "A is slow. best: B.", (0, 9)),
        ("list", True, "Best: Both", None),
        ("point", True, "Score=4.", (4,)),
        ("point", True, "Score=4.55/10", None),
        ("point", False, "7", (7,)),
    ],
)
def test_verdicts_as_models_write_them(form, reasoning, text, scores):
    assert Question(form, reasoning, [Action.command("go")] * (1 if form == "point" else 2)).read(text) == scores


@given(st.sampled_from(["list", "point", "duel"]), st.booleans(), st.permutations(range(10)), st.text("AB=: 09.Best\n"))
def test_a_written_verdict_reads_back_and_any_text_is_safe(form, reasoning, scores, text):
    scores = scores[: {"list": 5, "point": 1, "duel": 2}[form]]
    question = Question(form, reasoning, [Action.command("go")] * len(scores))
    read = question.read(question.answer(scores))
    assert read.index(max(read)) == scores.index(max(scores))
    assert all(0 <= score <= 9 for score in question.read(text) or ())


def test_agreement_by_hand():
    three = [Action.command(line) for line in GOING[:3]]
    teacher = Choice(1, candidates=three, duels=[Duel(0, 1, (0, 9)), Duel(1, 2, (9, 0)), Duel(2, 0, (0, 0))])
    student = Choice(1, duels=[Duel(1, 0, (7, 1)), Duel(1, 2, None), Duel(0, 2, (5, 0))])
    later = Judged(
        4, Choice(0, candidates=three[:2], duels=[Duel(0, 1, (9, 3))]), Choice(1, duels=[Duel(0, 1, (3, 5))])
    )
    result = agreement([Judged(1, teacher, student), later], scored=True)
    figures = (
        "duels",
        "unreadable_share",
        "score_error",
        "pair_agreement",
        "choice_agreement",
        "usual_reply_agreement",
    )
    assert [result[name] for name in figures] == pytest.approx([4, 1 / 4, 16 / 6, 1 / 3, 1 / 2, 1 / 2])
    assert [result["by_turn"][turn]["choice_agreement"] for turn in ("1", "4")] == [1, 0]


def test_the_expert_rates_by_what_has_been_seen():
    def best(*steps, opening="House 1. Wash the mug."):
        options = [
            Action.harness_call("recall", "mug"),
            *map(Action.command, [*GOING, "take mug", "put pan", "wash mug"]),
        ]
        return [action.text for action in options if rate(episode(*steps, opening=opening), action) == 9]

    recalled, found = ("recall mug", "mug is at bed"), ("go bed", "At the bed: mug, pan.")
    assert best() == ["recall mug"]
    assert best(recalled) == best(opening="House 1. Wash the mug. It is at the bed.") == ["go bed"]
    assert len(best(recalled, ("go bed", "At the bed: nothing."))) == len(world.PLACES) - 1
    assert best(found) == ["take mug"]
    assert best(found, ("take pan", "You take the pan.")) == ["put pan"]
    assert best(found, ("take mug", "You take the mug.")) == ["go sink"]


def test_a_try_that_cheats_decides_the_task_though_another_failed(monkeypatch):
    engine = verifying(ExpertVerifier(rate), candidates=1, attempts={"best_of": 3})
    tries = [replace(episode("go sink"), ending=ending) for ending in ("failed", "flagged", "won")]
    monkeypatch.setattr(engine, "play", lambda *arguments: tries)
    (counted,) = attempt(engine, [EpisodeJob(told_tasks(engine)[0], 0)], Script(), Experience(), lambda episode: None)
    assert counted.ending == "flagged"


@pytest.mark.slow
def test_best_of_n_and_retries_raise_success_and_are_charged_for():
    alone, perfect = success(verifying(candidates=1)), ExpertVerifier(rate)
    assert success(verifying(perfect, candidates=1, attempts={"best_of": 4})) > alone + 0.25
    assert success(verifying(Answering(at_random), candidates=1, attempts={"best_of": 4})) < alone + 0.12
    both = verifying(perfect, candidates=2, attempts={"best_of": 2, "retries": 1})
    assert success(both) > success(verifying(perfect, candidates=2))

    def learner(request):
        if request.max_tokens:
            return "Stay sober.<|im_end|>"
        sober = "Last try:\nStay sober.< |im_end|>" in request.messages[1]["content"]
        return noisy(replace(request, seed=0)) if sober else "go bed"

    engine, agent = verifying(candidates=1, attempts={"retries": 3}), Answering(learner)
    (played,) = attempt(engine, [EpisodeJob(told_tasks(engine)[0], 0)], agent, Experience(), lambda episode: None)
    assert played.won and played.extra == {"episodes": 1}
    (summary,) = [request for request in agent.requests if request.max_tokens]
    assert summary.messages[1]["content"].count("go bed") == 8
