"""The time and peak memory of `localrl data convert` at 10,000 and 100,000 rows, in each kind of file.

python benchmarks/data_scale.py [.jsonl] [.json] [.csv] [.parquet]
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

# The peak that the system keeps for a child includes its parent's, so the child reads its own.
_MEASURED = """
import re, sys, time, localrl
started = time.process_time()
count = localrl.convert_data(*sys.argv[1:])["conversations"]
print(count, time.process_time() - started, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def rows(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        call = {"id": "a", "function": {"name": "look_up", "arguments": json.dumps({"order": number})}}
        yield {
            "messages": [
                {"role": "user", "content": f"Where is order {number}? " * 15},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "a", "content": f"Depot {number * 7}"},
                {"role": "assistant", "content": f"It is at depot {number * 7}. " * 15},
            ]
        }


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)
        return
    with path.open("w", newline="") as stream:
        if path.suffix == ".csv":
            csv.writer(stream).writerows([["messages"], *([json.dumps(row["messages"])] for row in rows(count))])
        elif path.suffix == ".json":
            json.dump(list(rows(count)), stream)
        else:
            stream.writelines(f"{json.dumps(row)}\n" for row in rows(count))


def main() -> None:
    for suffix in sys.argv[1:] or (".jsonl", ".json", ".csv", ".parquet"):
        for count in (10_000, 100_000):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, "data").with_suffix(suffix), count)
                command = [sys.executable, "-c", _MEASURED, str(path), str(Path(folder, "out.jsonl"))]
                read, seconds, kib = map(float, subprocess.check_output(command).split())
            print(
                f"{suffix}: {read:,.0f} of {count:,} rows, {seconds:.1f} CPU seconds, {kib / 1024:.0f} MiB", flush=True
            )


if __name__ == "__main__":
    main()
