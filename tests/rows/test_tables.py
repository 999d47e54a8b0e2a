"""Tables as spreadsheets save them, as data and as tasks."""

from datetime import date

import pytest
from openpyxl import Workbook

from localrl import InputError
from localrl.data.transcripts import read_transcripts
from localrl.envs.own.answer_key import AnswerKey
from localrl.envs.own.prompting import prompted_task
from localrl.envs.task_rows import read_rows, read_tasks
from localrl.records import Action, Episode, Turn
from localrl.rows.sources import rows_of

ROWS = [{"question": "Ferry?", "answer": "At nine"}, {"question": "Nets?", "answer": "Anna"}]
BODY = "question,answer\nFerry?,At nine\nNets?,Anna\n"


@pytest.fixture
def table(tmp_path):
    def table(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return table


def values(path):
    return [row.problem or row.value for row in rows_of(path)]


def conversations(path):
    return [[message["content"] for message in one.messages] for one in read_transcripts(str(path))]


def tasks(path):
    return read_tasks(str(path), "env.tasks", lambda row: prompted_task(row, True))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("above", ["Harbour desk\n\n", "Harbour desk,\n", "Exported by,Ann\nOn,Monday\n\n", "Asked,\n"])
def test_what_is_above_the_header_is_left_out_and_noted(table, capsys, above, delimiter):
    path = table((above + BODY).replace(",", delimiter))
    assert values(path) == ROWS
    assert len(tasks(path)) == 2
    assert "above a table's header" in capsys.readouterr().err


def test_columns_of_the_users_own_keep_their_header(table):
    assert values(table("Title\n\ncity,days\nOslo,2\n")) == [{"city": "Oslo", "days": "2"}]
    assert [row["kind"] for row in values(table("city,kind\nOslo,\n\nRome,question\n"))] == ["", "question"]
    assert values(table(BODY + BODY)) == ROWS * 2


@pytest.mark.parametrize(
    ("body", "cells"),
    [
        ('First?\t"\nSecond?\t"\nNets?\tAnna\n', [["First?", '"'], ["Second?", '"'], ["Nets?", "Anna"]]),
        ('"Tide" means?\tThe sea\nNets?\t"Anna"\n', [['"Tide" means?', "The sea"], ["Nets?", '"Anna"']]),
        ('Code?\t"def f():\n\treturn ""a"""\n', [["Code?", 'def f():\n\treturn "a"']]),
        ('Poem?\t"\nA line"\n', [["Poem?", "\nA line"]]),
    ],
)
def test_quotes_are_text_only_where_the_file_was_not_quoted(table, body, cells):
    assert [list(row.values()) for row in values(table(f"question\tanswer\n{body}", "a.tsv"))] == cells


@pytest.mark.parametrize(
    ("last", "cause"), [("Boats?,#N/A", "#N/A"), ("Cost?,#DIV/0!", "#DIV/0!"), ("Total,7", "Total")]
)
def test_an_error_or_a_total_is_named_in_data_and_in_tasks(table, last, cause):
    *_, bad = read_transcripts(str(path := table(BODY + last)))
    assert bad.number == 3 and cause in bad.problem
    with pytest.raises(InputError, match=f"row 3: .*{cause}"):
        tasks(path)


def test_what_only_looks_like_an_error_or_a_total_is_read(table):
    assert len(tasks(table("kind,question,cost\ntotal,Boats?,#N/A\ntotal,#1?,2\n"))) == 2


@pytest.mark.parametrize(("number", "reply"), [(0, "3.5"), (1, "1250"), (2, "1250")])
def test_numbers_with_a_decimal_comma_or_a_space_are_won(table, number, reply):
    path = table("prompt;answer\nCost?;3,5\nBoats?;1 250\nOars?;1\N{NO-BREAK SPACE}250\n")
    key, task = AnswerKey({"env.tasks": read_rows(str(path), "env.tasks")}), tasks(path)[number]
    for answer, score in ((reply, 1), ("250", 0)):
        assert key.grade(Episode(task, 1, turns=[Turn({}, Action.final(answer), "")]))[0] == score


@pytest.mark.parametrize(("column", "again"), [("ticket_id", "{}"), ("Order No", "{}"), ("conversation_id", "")])
def test_messages_are_grouped_by_the_id_that_they_share(table, column, again):
    lines = [f"{n},{2 * n},user,q{n}\n{again.format(n)},{2 * n + 1},assistant,a{n}\n" for n in (1, 2)]
    assert conversations(table(f"{column},id,role,content\n{''.join(lines)}")) == [["q1", "a1"], ["q2", "a2"]]


def test_two_ids_that_could_group_the_messages_are_not_guessed_between(table):
    with pytest.raises(InputError, match="shop_id, order_id"):
        conversations(table("shop_id,order_id,role,content\n1,1,user,a\n1,1,assistant,b\n"))


@pytest.mark.parametrize(("column", "form"), [("turn", "{}"), ("timestamp", "2024-03-05 10:{:02}")])
def test_messages_are_put_in_order(table, column, form):
    said = [(10, "user", "c"), (11, "assistant", "d"), (1, "user", "a"), (2, "assistant", "b")]
    lines = [f"1,{form.format(place)},{role},{text}\n" for place, role, text in said]
    assert conversations(table(f"conversation_id,{column},role,content\n{''.join(lines)}")) == [list("abcd")]


def test_turns_that_start_again_are_not_shuffled_together(table):
    (row,) = read_transcripts(str(table("turn,role,content\n" + "1,user,a\n2,assistant,b\n" * 2)))
    assert "'turn' starts again" in row.problem


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for cells in (["Harbour desk"], [], [None, "Question", "Answer"]):
        sheet.append(cells)
    answers = [("Anna", "General"), (0.1 + 0.2, "General"), (0.25, "0%"), (7, "000"), (date(2024, 3, 5), "d/m/yy")]
    for answer, form in [*answers, ("#N/A", "General")]:
        sheet.append([None, "Which?", answer])
        sheet.cell(sheet.max_row, 3).number_format = form
    book.save(tmp_path / "a.xlsx")
    *rows, error = rows_of(tmp_path / "a.xlsx")
    assert [row.value["answer"] for row in rows] == ["Anna", "0.3", "25%", "007", "2024-03-05"]
    assert "#N/A" in error.problem and "sheet 'Sheet' is not read" in rows[0].notes[0]
    sheet.delete_rows(sheet.max_row)
    book.save(tmp_path / "a.xlsx")
    assert len(tasks(tmp_path)) == len(conversations(tmp_path)) == 5
