"""The answers that each row accepts."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from localrl import console
from localrl.envs.own.answers import answer_read, answers_match, final_answer, names_a_form
from localrl.envs.own.prompting import messages_of
from localrl.envs.task_rows import each_row
from localrl.records import FINAL, Episode, Message, Task
from localrl.rows.columns import answer_of
from localrl.rows.row import Row, lowered, unpacked

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)*\]")
"""As pandas writes a list into a cell, or an array, which has no commas."""
_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+")
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_SHORT_ANSWER = re.compile(r".{1,40}")
_MARKED_ANSWER = re.compile(r"\\boxed\{|<answer>|^#### .{1,40}\s*\Z", re.MULTILINE)
_ALTERNATIVES = ("text", "aliases")
"""Where SQuAD and TriviaQA list them."""


class AnswerKey:
    """Grades a final reply against the answer of its task's row. It is false where no row has one."""

    def __init__(self, rows: Mapping[str, Sequence[Row]]) -> None:
        """`rows` are by the setting that names them. A row that no reply could win is refused."""
        self._accepted: dict[str, list[Any]] = {}
        answers = [(row, answer_of(row.value)) for some in rows.values() for row in some]
        if any(answer is not None for _, answer in answers):
            with_commas = {row.file for row, answer in answers if row.delimiter and _has_decimal_comma(answer)}
            for key, some in rows.items():
                self._accepted.update(each_row(some, key, partial(_read, with_commas=with_commas)))

    def __bool__(self) -> bool:
        return bool(self._accepted)

    def grade(self, episode: Episode) -> tuple[float, str]:
        """The score, and for a loss what was expected and what was given."""
        accepted = self._accepted[repr(answer_of(episode.task.row))]
        expected = f"The answer is {final_answer(str(accepted[0])).strip()!r:.200}"
        action = episode.turns[-1].action if episode.turns else None
        if not action or action.name != FINAL:
            cause = "the reply was cut off" if episode.turns and episode.turns[-1].cut_off else "none was given"
            return 0.0, f"{expected}, and {cause}."
        if any(answers_match(action.argument, answer) for answer in accepted):
            return 1.0, ""
        return 0.0, f"{expected}, and the reply was read as {answer_read(action.argument, accepted[0])!r:.200}."


def take_solutions_as_answers(rows: Mapping[str, list[Row]]) -> None:
    """Where no row has an answer, and most have a `solution` that states one. In coding datasets it holds a program."""
    tables = [row.value for some in rows.values() for row in some if isinstance(row.value, dict)]
    stated = [(row, solution) for row in tables if _states_an_answer(solution := lowered(row).get("solution"))]
    if 2 * len(stated) > len(tables) and all(answer_of(row) is None for row in tables):
        console.say("The tasks have no answer column, so replies are graded against their solution column.")
        for row, solution in stated:
            row["answer"] = solution


def _states_an_answer(solution: Any) -> bool:
    if not isinstance(solution, str):
        return isinstance(solution, int | float)
    return bool(_SHORT_ANSWER.fullmatch(solution.strip()) or _MARKED_ANSWER.search(solution))


def form_to_tell(form: str, instructions: str, tasks: Sequence[Task]) -> str:
    """Nothing, where every task asks for a form already."""
    prompts = (messages_of(task.row.get("prompt", "")) for task in tasks)
    is_told = names_a_form(instructions) or all(any(names_a_form(m["content"]) for m in one) for one in prompts)
    return "" if is_told else form


def told(history: Sequence[Message], form: str) -> Sequence[Message]:
    """A row's own system message takes the place of the environment's, so it needs the form too."""
    if not form or not history or history[0]["role"] != "system":
        return history
    return [history[0] | {"content": f"{history[0]['content']}\n{form}"}, *history[1:]]


def _read(row: Row, with_commas: set[Path]) -> tuple[str, list[Any]]:
    answer = value = answer_of(row.value)
    if row.delimiter and isinstance(answer, str):
        value = _in_cell(answer.strip(), row.delimiter, row.file in with_commas)
    if isinstance(value, dict) and (names := [name for name in _ALTERNATIVES if name in value]):
        listed = value[names[0]]
        value = listed if isinstance(listed, list) else [listed, value]
    items = value if isinstance(value, list) else [value]
    if not (accepted := [item for item in items if item is not None and final_answer(str(item)).strip()]):
        also = ", and its solution states none" if "solution" in lowered(row.value) else ""
        raise ValueError(f"it has no answer{also}. Give it one, or name a function that grades in env.verdict")
    return repr(answer), accepted


def _has_decimal_comma(cell: Any) -> bool:
    text = str(cell).strip()
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not _THOUSANDS_OR_DECIMALS.fullmatch(text)


def _in_cell(cell: str, delimiter: str, has_decimal_commas: bool) -> Any:
    """Spreadsheets separate with semicolons where a comma marks decimals."""
    if _LIST_OF_TEXTS.fullmatch(cell):
        with suppress(SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    if cell.startswith("{"):
        with suppress(ValueError):
            return unpacked(cell, "its answer")
    unclear = _THOUSANDS_OR_DECIMALS.fullmatch(cell) if delimiter == ";" else None
    if unclear and (unclear[1] == ",") != has_decimal_commas:
        whole, decimal = cell.replace(unclear[1], ""), cell.replace(unclear[1], "," if has_decimal_commas else ".")
        raise ValueError(f"its answer {cell} is ambiguous. Write {whole} or {decimal}")
    if _has_decimal_comma(cell) or (unclear and has_decimal_commas):
        return [float(re.sub(r"[.\s]", "", cell).replace(",", ".")), *([] if unclear else [cell])]
    return cell
