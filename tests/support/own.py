"""Runtimes for the user's own files."""

import json
from contextlib import ExitStack, closing

from localrl.recipe.loading import resolve
from localrl.runtime.loading import Runtime


def runtimes(folder):
    """For a fixture to yield from. `rows` is the text of a CSV file, or a list to write as JSON Lines."""

    def runtime(source, env, *overrides, rows=None):
        (folder / "safe.py").write_text(source)
        env = {"file": str(folder / "safe.py")} | env if source else env
        if rows:
            file = folder / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
            file.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
            env |= {"tasks": str(file), "held_out": 0}
        raw = {"model": {"name": "a/b"}, "env": env, "grpo": {}}
        return stack.enter_context(closing(Runtime(resolve(raw, overrides))))

    with ExitStack() as stack:
        yield runtime
