"""Escape codes in data are shown as text."""

import json
import unicodedata

from hypothesis import given
from hypothesis import strategies as st
from rich.table import Table

from localrl import console
from localrl.cli.tables import print_rounds
from tests.support import commands
from tests.support.servers import mock_server

CODES = "\x1b]0;title\x07\x1b[2J\x9b1m\r."
SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b1m\r."


@given(st.text(st.characters(max_codepoint=0x200)))
def test_no_control_character_is_left_but_line_ends_and_tabs(text):
    assert {char for char in console.plain(text) if unicodedata.category(char) == "Cc"} <= {"\n", "\t"}


def test_every_way_of_printing_shows_them_as_text(capsys):
    table = Table(CODES, title=CODES, min_width=60)
    table.add_row(f"[bold]{CODES}")
    console.say(CODES)
    console.warn(CODES)
    console.say_traceback(ValueError, ValueError(CODES), None)
    with console.progress(CODES, 1) as advance:
        advance(1, CODES)
    console.show(CODES)
    console.show(table)
    out, err = capsys.readouterr()
    assert (out.count(SHOWN), err.count(SHOWN), "[bold]" in out) == (4, 5, True)
    assert not set(out + err) & set("\x1b\x07\x9b\r")


def test_a_cell_an_exception_and_an_upstreams_error_do_not_reach_the_terminal(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({CODES: "cell"}))
    (tmp_path / "reward.py").write_text(f"raise ValueError({CODES!r})")
    with mock_server(lambda path, body: (400, CODES.encode())) as address:
        for override in (
            f"sft.data={tmp_path / 'rows.jsonl'}",
            f"grpo.rewards.own.file={tmp_path / 'reward.py'}",
            f"grpo.judge.endpoint={{base_url: '{address}', model: m}}",
        ):
            result = commands.localrl("run", "quickstart", override, "export=null", "--out", tmp_path / "out")
            assert result.exit_code == 2 and r"\x1b]0;title" in result.stderr, result.stderr
            assert "\x1b" not in result.output


def test_a_kind_of_task_is_text_in_a_table(capsys):
    print_rounds({"start": {"success": 1, "kinds": {CODES: {"success": 1}}}, "rounds": []})
    assert SHOWN in capsys.readouterr().out


def test_a_bugs_traceback_is_text():
    bug = f"from localrl import api\ndef run(*given, **named): raise KeyError(1) from OSError({CODES!r})\napi.run = run"
    result = commands.in_new_process("run", "quickstart", prelude=bug)
    assert (result.returncode, "Traceback" in result.stderr, SHOWN in result.stderr) == (1, True, True)
