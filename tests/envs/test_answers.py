"""Which replies match a row's answer."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localrl import InputError, RunError
from localrl.envs.own.answers import answers_match
from localrl.recipe.sft import SftSettings
from localrl.rollout.demonstrations import demonstrate
from tests.support.own import runtimes
from tests.support.playing import Script, play_one

PROMPTS = {"name": "prompts"}
TIMES, DASH = "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"


@pytest.fixture
def runtime_of(tmp_path):
    yield from runtimes(tmp_path)


@given(st.integers(-(10**7), 10**7), st.sampled_from(["{}", "So 1 + 2 gives {:,}.", "\\boxed{{{}}} in 5", "#### {}.0"]))
def test_a_number_is_found_however_it_is_written(number, form):
    assert answers_match(form.format(number), f"Work.\n#### {number}")
    assert not answers_match(form.format(number), number + 1)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("I think <answer>\n New\nyork\n</answer>", "New York", "York"),
        ("Paris, Rome or Oslo", "paris, rome or oslo.", "Paris"),
        ("On day 3, 4 are left.", 4, 3),
        ("It grew from 3 to 4.", 4, 3),
        ("It takes 2 hours, or 120 minutes.", 120, 2),
        ("It is 1/2, or 0.5, or 50%.", 0.5, 2),
        ("\\boxed{1/2} or \\boxed{0.5}", 0.5, 2),
        ("\\boxed{3}? No, that is 3 or 4 too few.\nAnswer: 7", 7, 3),
        ("\\boxed{\\frac{\\sqrt{3}}{2}}", "\\frac{\\sqrt{3}}{2}", 2),
        ("\\boxed{2^{10}}", "2^{10}", 10),
        ("Answer: 3/4", "3/4", 4),
        ("Answer:\n.5", 0.5, 5),
        ("So. **Final Answer:** \N{MINUS SIGN}1{,}000", -1000, 1000),
        ("#### Step 1\nSo it is 0.00001", 1e-5, 1),
        ("The answer: \\boxed{\\text{B}}", "b", "A"),
        ("0,5", 0.5, 5),
        (f"{DASH}5", -5, 5),
        ("It is 1 250.", 1250, 250),
        ("7", "7", "007"),
        ("The code is 007.", "007", "07"),
        ("3.1", "3.1", "3.10"),
        ("It costs $2.50.", 2.5, 2),
        ("27", "27.0", "27.10"),
        ("Jose\N{COMBINING ACUTE ACCENT}", "Jos\N{LATIN SMALL LETTER E WITH ACUTE}", "Jose"),
        ("it\N{RIGHT SINGLE QUOTATION MARK}s", "it's", "its"),
        ("The total is 458 for order 43.\nAnswer: 458", 458, 43),
        ("1/2", 0.5, 2),
        ("It is \\(\\dfrac{1}{2}\\) of it.", "0.5", 0.51),
        ("0.333333", "1/3", "3/10"),
        ("Answer: 2 1/2", 2.5, 10.5),
        ("Answer: -3/4", "-\\frac{3}{4}", 0.75),
        ("1/10000000", 1e-7, 2e-7),
        ("50%", 0.5, 5),
        ("\\boxed{5 \\text{ cm}^2}", 5, 2),
        ("\\boxed{\\frac{1}{\\sqrt{2}}}", "\\frac{\\sqrt{2}}{2}", "\\sqrt{2}"),
        ("So we get $1 + 2x$.", "2x+1", "2x-1"),
        ("Answer: x^2 + 3", "3 + x^{2}", "x^2 + 3t"),
        ("Answer: 2√2", "\\sqrt{8}", 2),
        ("2024-01-05", "2024-01-05", "2024-05-01"),
        ("[1,2,3]", "[1, 2, 3]", "[3, 2, 1]"),
        ("listen", "Listen", "silent"),
        ('```json\n{"b": 2, "a": 1}\n```', {"a": 1, "b": 2}, {"a": 1}),
    ],
)
def test_the_final_answer(reply, right, wrong):
    assert answers_match(reply, right)
    assert not answers_match(reply, wrong)


@pytest.mark.parametrize(
    "reply",
    [
        *("1:5", f"2 {TIMES} 5", "2 x 5", "2 \\times 5", "2**5", f"4{DASH}5", "1.2.5", "1,2,5", "x > 5", "B5", "5²"),
        *("5\\pi", "5x", "5 million", "\\sqrt{5}", "2 + 3", "10/2", "25/5"),
    ],
)
def test_a_number_inside_something_larger_is_not_that_number_and_a_sum_is_not_its_result(reply):
    assert not answers_match(reply, 5)


@pytest.mark.parametrize(
    "form",
    [
        *("{} or {}", "Answer: {} or {}", "It is {}, or maybe it is {}.", "x = {} or x = {}", "{} kg or {} kg"),
        *(
            "{0} or {1} or {1}",
            "{}, {}",
            "1 2 {} {}",
            "between {} and {}",
            "{} to {}",
            "\\boxed{{{} \\text{{ or }} {}}}",
        ),
        *("$\\boxed{{{}}}$ or $\\boxed{{{}}}$", "<answer>{}</answer> or <answer>{}</answer>", "{1} or more"),
    ],
)
def test_a_hedge_wins_with_neither_of_its_values(form):
    assert not any(answers_match(form.format(3, 5), answer) for answer in (3, 5))


def test_a_hedge_between_texts_or_formulas_loses():
    assert not answers_match("\\boxed{Rome} or \\boxed{Paris}", "Paris")
    assert not answers_match("$2x-1$ or $2x+1$", "2x+1")
    assert answers_match("$1+2x$, or $2x+1$", "2x+1")


@pytest.mark.parametrize(
    "reply", ["x = 5", "5kg", "Step 1: 5", "2 + 3 -> 5!", "<b>5</b>", "答案是5", "$5/h", "5^\\circ"]
)
def test_a_number_among_words_is_that_number(reply):
    assert answers_match(reply, 5)


@settings(max_examples=12)
@given(st.integers(-999, 999), st.sampled_from([2, 4, 5, 8, 16, 125]))
def test_a_fraction_equals_its_decimal_and_no_other(top, bottom):
    value = Fraction(top, bottom)
    assert answers_match(f"It is {value}.", float(value))
    assert not answers_match(f"It is {value}.", float(value) + 0.001)


@given(st.text("0123 ,./-\\{}$^e%\n[]'", max_size=12), st.sampled_from([5, "007", "a b", {"a": 1}]))
def test_any_reply_is_won_or_lost(reply, expected):
    assert answers_match(reply, expected) in (True, False)


@pytest.mark.slow
def test_a_reply_that_cannot_be_worked_out_is_lost_on_any_thread_and_the_next_is_graded():
    replies = ["\\boxed{9^{9^{9^{9}}}}", "9^9^9^9", "\\boxed{\\sqrt{12}}"]
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(answers_match, replies, ["2\\sqrt{3}"] * 3)) == [False, False, True]


@pytest.mark.parametrize(
    ("rows", "right", "wrong"),
    [
        ("prompt,answer\nQ,\"['Paris', 'paris, france']\"\n", "Paris", "France"),
        ("prompt,answer\nQ,\"['Paris' 'paris, france']\"\n", "Paris, France", "ParisParis, France"),
        ("prompt,answer\nQ,{'text': ['Paris']}\n", "Paris", "text"),
        ('prompt,answer\nQ,"[1, 2]"\n', "[1, 2]", "2"),
        ([{"prompt": "Q", "answer": {"text": ["Paris"], "answer_start": [3]}}], "Paris", "3"),
        ([{"prompt": "Q", "answer": "007"}], "007", "7"),
        ("prompt,answer\nQ,3.10\n", "3.10", "3.1"),
        ('prompt,answer\nQ,"1,125"\n', "1125", "1.125"),
        ("prompt;answer\nQ;1,125\nR;3,5\n", "1.125", "1125"),
        ("prompt;answer\nQ;3,5\nR;1 250\n", "3.5", "35"),
        ("prompt;answer\nR;3,5\nQ;1 250\n", "1250", "250"),
        ([{"prompt": "Q", "reward_model": {"style": "rule", "ground_truth": "2"}}], "It is 2.", "3"),
    ],
)
def test_an_answer_as_files_hold_it(runtime_of, rows, right, wrong):
    engine = runtime_of("", PROMPTS, rows=rows).engine
    (task,) = (task for task in engine.spec.env.tasks("train") if task.row["prompt"] == "Q")
    assert [play_one(engine, Script(reply), task).won for reply in (right, wrong)] == [True, False]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": "Q", "answer": "a"}, {"prompt": "R", "answer": []}], "row 2: it has no answer"),
        ([{"prompt": "Q", "answer": {"text": []}}], "row 1: it has no answer"),
        ("prompt,answer\nQ,a\nR,[]\nS,\n", "(?s)row 2: it has no answer.*row 3"),
        ("prompt;answer\nQ;7\nR;1,125\n", r"row 2: .* ambiguous. Write 1125 or 1\.125"),
        ("prompt;answer\nQ;3,5\nR;1.125\n", "row 2: .* ambiguous. Write 1125 or 1,125"),
    ],
)
def test_a_row_that_cannot_be_won_or_is_ambiguous_is_named(runtime_of, rows, cause):
    with pytest.raises(InputError, match=cause):
        runtime_of("", PROMPTS, rows=rows)


@pytest.mark.parametrize("wins_once", [False, True])
def test_a_run_with_no_win_shows_what_was_expected_and_what_was_given(runtime_of, capsys, wins_once):
    runtime = runtime_of("", PROMPTS, rows="prompt,answer\nThe total?,458\n")
    lost = play_one(runtime.engine, Script("The total is 458 for order 43."))
    assert not lost.won and "'458'" in lost.reason and "'43'" in lost.reason
    assert not wins_once or play_one(runtime.engine, Script("458")).won
    runtime.close()
    assert (lost.reason in capsys.readouterr().err) != wins_once


@pytest.mark.parametrize(
    ("row", "override", "system"),
    [
        ({"prompt": "The total?", "answer": 458}, "seed=0", "{form}"),
        ({"prompt": "The total?", "answer": 458, "system": "Be brief."}, "seed=0", "Be brief.\n{form}"),
        ({"prompt": "The total, in \\boxed{}?", "answer": 458}, "seed=0", ""),
        ({"prompt": "The total?", "answer": 458}, "sft.data={rows}", ""),
        ({"prompt": "The total?"}, "seed=0", ""),
    ],
)
def test_the_model_is_told_the_form_of_an_answer_unless_something_else_teaches_it(
    runtime_of, tmp_path, row, override, system
):
    runtime = runtime_of("", PROMPTS, override.format(rows=tmp_path / "rows.jsonl"), rows=[row])
    form = type(runtime.recipe.env).model_fields["answer_form"].default
    played = play_one(runtime.engine, Script())
    assert (played.system, played.opening) == (system.format(form=form), row["prompt"]) and "Answer:" in form


def test_a_run_names_its_long_prompts_and_a_teachers_wrong_answer_before_the_model_loads(
    runtime_of, random_models, tmp_path, capsys
):
    rows = [{"prompt": "the kettle " * count, "answer": 458} for count in (1, 900)]
    runtime = runtime_of("", PROMPTS, f"model.name={random_models['llama']}", "model.max_length=512", rows=rows)
    assert runtime.chat and "1 of 2 training tasks" in capsys.readouterr().err
    teacher, settings = Script("458 for order 43"), SftSettings(demonstrations=2)
    with pytest.raises(RunError, match=r"won none.*'458'.*'43'"):
        demonstrate(runtime.engine, teacher, runtime.experience, settings, 0, tmp_path)


@pytest.mark.parametrize("solution", ["34", 34, "Seventeen twice is\n$\\boxed{34}$, as we have now shown at length."])
def test_a_solution_column_is_the_answer_where_it_states_one(runtime_of, solution):
    runtime = runtime_of("", PROMPTS, rows=[{"prompt": "17 + 17?", "Solution": solution}])
    assert [play_one(runtime.engine, Script(reply)).won for reply in ("Answer: 34", "Answer: 17")] == [True, False]


def test_a_solution_that_states_no_answer_among_those_that_do_is_named(runtime_of):
    solutions = ["1", "2", "Suppose not.\nThen a contradiction follows."]
    with pytest.raises(InputError, match="solution states none"):
        runtime_of("", PROMPTS, rows=[{"prompt": f"Task {n}", "solution": one} for n, one in enumerate(solutions)])


def test_a_solution_that_is_a_program_grades_nothing_and_an_answer_comes_first(runtime_of):
    assert not runtime_of("", PROMPTS, rows=[{"prompt": "Add.", "solution": "def f(a):\n    return a"}]).env.has_verdict
    runtime = runtime_of("", PROMPTS, rows=[{"prompt": "17 + 17?", "solution": "Add them.", "answer": 34}])
    assert play_one(runtime.engine, Script("34")).won


@pytest.mark.parametrize(
    ("system", "own", "shown"),
    [
        ("Think.", None, "Think.\nFORM"),
        ("Put it in <answer> tags.", None, "Put it in <answer> tags."),
        ("Think.", "Be brief.", "Be brief.\nFORM"),
    ],
)
def test_a_system_prompt_is_given_to_rows_that_have_none(runtime_of, system, own, shown):
    row = {"prompt": "17 + 17?", "answer": 34} | ({"system": own} if own else {})
    runtime = runtime_of("", PROMPTS | {"system": system, "answer_form": "FORM"}, rows=[row])
    assert play_one(runtime.engine, Script("34")).prompt[0] == {"role": "system", "content": shown}
