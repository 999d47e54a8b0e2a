"""Files as rows."""

import csv
import gzip
import json

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from localrl import InputError
from localrl.rows import json_files, parquet_files
from localrl.rows.sources import files_of, rows_of
from tests.support.commands import in_new_process
from tests.support.servers import mock_server

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
REUSED = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def values(path):
    return [row.problem or row.value for row in rows_of(path)]


@REUSED
@given(st.lists(VALUES, min_size=1, max_size=5), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 9))
def test_an_array_reads_as_json_does_wherever_the_chunks_fall(tmp_path, monkeypatch, items, indent, escaped, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    rows = [{"value": item} for item in items]
    (tmp_path / "a.json").write_text(json.dumps([*rows, *items], indent=indent, ensure_ascii=escaped), newline="")
    assert values(tmp_path / "a.json") == [*rows, *items]


@REUSED
@given(st.text('[]{}",:\n 1a\\', max_size=20), st.sampled_from(["a.json", "a.jsonl", "a.csv", "a"]))
def test_any_text_gives_rows_or_an_input_error(tmp_path, text, name):
    (tmp_path / name).write_text(text)
    try:
        numbers = [row.number for row in rows_of(tmp_path / name)]
    except InputError as error:
        assert name in str(error)
    else:
        assert numbers == sorted(set(numbers))


@REUSED
@given(
    st.lists(st.tuples(*[st.text('ab ,;"\n\t|é', min_size=1).filter(str.strip)] * 2), max_size=4),
    st.sampled_from(",;\t|"),
)
def test_csv_reads_back_with_any_delimiter(tmp_path, cells, delimiter):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([("Prompt", "COMPLETION"), (), *cells])
    assert values(tmp_path / "a.csv") == [{"prompt": a, "completion": b} for a, b in cells]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.json", '{"a": 1}\n\n{"a": 2}\n'),
        ("array.jsonl", '[{"a": 1},\n{"a": 2}]'),
        ("pretty.jsonl", '{\n "a": 1\n}\n{\n "a": 2\n}'),
        ("wrapped.json", '{"version": 1, "data": [{"a": 1}, {"a": 2}]}'),
        ("joined.txt", '\ufeff{"a": 1}\r\n\ufeff{"a": 2}'),
        ("packed.jsonl.gz", '{"a": 1}\n{"a": 2}'),
    ],
)
def test_the_content_decides_the_layout(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    assert values(tmp_path / name) == [{"a": 1}, {"a": 2}]


def test_a_line_over_a_limit_costs_that_line(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "LONGEST", 300_000)
    lines = ["{oops", '"' + "x" * 999_999 + '"', "[" * 70 + "]" * 70, "[" * 200_000, '"\\ud83d"', '{"a": 1}']
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    *problems, good = values(tmp_path / "a.jsonl")
    for problem, cause in zip(
        problems, ["not valid JSON", "MB for a row", "64 levels", "64 levels", "surrogate"], strict=True
    ):
        assert cause in problem
    assert good == {"a": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[{"a": 1},\n{"a": oops}]', r"row 2 \(line 2\): it is not valid JSON"),
        ("a.json", b'[{"a": 1},\n{"a": 2}', "the file ends before its list does"),
        ("a.json", b'[{"a": "' + b"x" * 999_999, "MB for a row"),
        ("a.json", b"[" * 200_000, "64 levels"),
        ("a.json", '[{"a": "é"}]'.encode("cp1252"), "Save it as UTF-8"),
        ("a.json", '[{"a": 1}]'.encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", b'a,b\n1,2\n"open,3\n4,5\n', "row 2: it is not valid CSV"),
        ("a.csv", b"a,A\n1,2\n", "two columns named 'a'"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 99)[:-9], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(json_files, "LONGEST", 300_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        values(tmp_path / name)


def test_parquet_does_not_give_one_tool_the_arguments_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "_BATCH", 1)
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}]}, {"calls": [{"arguments": {"n": 2}}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet") == rows


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    for name in ("b/2.traj", "a.jsonl", "README.md", ".cache/c.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert files_of(str(tmp_path)) == [tmp_path / "a.jsonl", tmp_path / "b/2.traj"]


@pytest.mark.slow
def test_a_hub_data_set_is_read_by_its_split_and_offline_from_the_cache(tmp_path, monkeypatch):
    commit, row = "a" * 40, b'{"prompt": "Hi", "completion": "Hello"}\n'
    files = {"train.jsonl": row * 3, "test.jsonl": row}

    def answer(path, body):
        name = path.partition("?")[0].rpartition("/")[2]
        listing = [{"type": "file", "path": n, "size": len(content), "oid": commit} for n, content in files.items()]
        if "me/chats" not in path:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if "/resolve/" in path and name in files:
            return 200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{name}"'}
        if "/paths-info/" in path:
            return 200, [entry for entry in listing if entry["path"].encode() in body]
        if "/tree/" in path and name in (commit, "main"):
            return 200, listing
        if path.startswith("/api/") and "/tree/" not in path:
            return 200, {"id": "me/chats", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}

    program = f"""
import datasets, huggingface_hub, localrl, pathlib
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False  # Both go to other hosts.
def check(*sources):
    for source in sources:
        try:
            print(localrl.check_data(source)["conversations"])
        except localrl.InputError as error:
            print(error)
check("me/chats", "me/chats:test", "me/chats:dev", "me/missing")
datasets.load_dataset("me/chats2")
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
check("me/chats", "me/chats2:test", "me/chats3")
next(pathlib.Path({str(tmp_path)!r}).glob("*chats/snapshots/*/train.jsonl")).unlink()
check("me/chats")
raise SystemExit
"""
    with mock_server(answer) as address:
        for name in ("HF_HUB_CACHE", "HF_HOME"):
            monkeypatch.setenv(name, str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        result = in_new_process(prelude=program)
    assert result.returncode == 0, result.stderr
    train, test, split, missing, ours, theirs, uncached, partial = result.stdout.splitlines()
    assert (train, test, ours, theirs) == ("3", "1", "3", "1"), result.stderr
    assert "has no split 'dev'. It has: train, test" in split
    assert "no file or folder me/missing" in missing
    assert "cannot be read from the hub" in uncached and "cannot be read from the hub" in partial
