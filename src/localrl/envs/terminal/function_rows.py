"""Reads tasks from rows in HumanEval's or MBPP's form."""

import ast
import builtins
import sys
import warnings
from typing import Any

from localrl.envs.task_rows import read_tasks
from localrl.envs.terminal.jobs import Contents, FunctionTests, TerminalTask, text_file
from localrl.files import fingerprint
from localrl.records import Action, Task
from localrl.rows.row import Row, lowered, unpacked

_FILE = "solution.py"


def read_rows(source: str, key: str) -> dict[Task, TerminalTask]:
    jobs: dict[Task, TerminalTask] = {}

    def make(row: Row) -> Task:
        fields = {name: _lines(value) for name, value in lowered(row.value).items()}
        if {"prompt", "test", "entry_point"} <= fields.keys():
            instruction, start, tests, solution = _human_eval(fields)
        elif "test_list" in fields and fields.keys() & {"text", "prompt"}:
            instruction, start, tests, solution = _mbpp(fields)
        else:
            raise ValueError(
                "it has neither HumanEval's columns (prompt, test, entry_point) nor MBPP's (text, test_list). "
                f"It has: {', '.join(fields)}"
            )
        moves = [Action("view", {"path": _FILE}), Action("edit", {"path": _FILE, "new": solution})] if solution else []
        contents = Contents({_FILE: text_file(start)}, tests, moves=moves)
        label = f"{fields['task_id']}-" if "task_id" in fields else ""
        task = Task(f"{label}{fingerprint(instruction, start)[:8]}", "function")
        jobs[task] = TerminalTask(instruction, lambda: contents)
        return task

    read_tasks(source, key, make)
    return jobs


def _human_eval(fields: dict[str, Any]) -> tuple[str, str, FunctionTests, str]:
    """The tests call the prompt's helpers as the task wrote them, not as the agent left them."""
    prompt, test, name = (str(fields[column]) for column in ("prompt", "test", "entry_point"))
    try:
        setup = ast.unparse(_parsed(prompt, "prompt"))
    except ValueError:  # A signature with no docstring has no body yet.
        setup = ast.unparse(_parsed(f"{prompt.rstrip()}\n    pass", "prompt"))
    if not (name := name.strip()).isidentifier():
        raise ValueError(f"its entry_point, {name!r}, is not a name")
    tree = _parsed(test, "test")
    if "check" not in _defined(tree):
        raise ValueError("its test does not define check(candidate)")
    body = str(fields.get("canonical_solution", ""))
    tests = FunctionTests(_FILE, [name], f"{test}\ncheck({name})\n", setup)
    return f"Complete the function {name} in {_FILE}.", prompt, tests, prompt + body if body.strip() else ""


def _mbpp(fields: dict[str, Any]) -> tuple[str, str, FunctionTests, str]:
    """The first test is shown, as it alone gives the function's name, unless it is the only one."""
    asserts, imports, extra = (_list(fields, name) for name in ("test_list", "test_imports", "challenge_test_list"))
    if not asserts:
        raise ValueError("its test_list is empty")
    code = str(fields.get("code", ""))
    tests = "\n".join([str(fields.get("test_setup_code", "")), *asserts, *extra])
    tree = _parsed(tests, "tests")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    stored = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if code.strip():
        reference = _parsed(code, "code")
        names = used & _defined(reference)
        imports += [ast.unparse(node) for node in reference.body if isinstance(node, ast.Import | ast.ImportFrom)]
    else:
        names = used - stored - _defined(tree) - set(dir(builtins)) - sys.stdlib_module_names
    if not names:
        raise ValueError("its tests call nothing that the solution defines")
    imports += [f"import {name}" for name in sorted(used - names - stored) if name in ("math", "sys", "re", "cmath")]
    example = f" For example:\n{asserts[0]}" if len(asserts + extra) > 1 else ""
    text = str(fields.get("text") or fields["prompt"]).strip()
    instruction = f"{text}\nDefine {', '.join(sorted(names))} in {_FILE}.{example}"
    return instruction, "", FunctionTests(_FILE, sorted(names), tests, "\n".join(imports)), code.strip() and f"{code}\n"


def _list(fields: dict[str, Any], name: str) -> list[str]:
    value = unpacked(fields.get(name), name) or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"its {name} is not a list of lines")
    return value


def _lines(value: Any) -> Any:
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


def _parsed(source: str, column: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"its {column} is not Python ({error})") from None


def _defined(tree: ast.Module) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
