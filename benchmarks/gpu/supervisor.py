"""Runs the checks in a worker process. After an error, a crash or a hang, a new worker goes on with the next check.

A failed kernel spoils its process's CUDA context, so catching the exception would not do.
"""

import faulthandler
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import InputError, RunError
from localrl.isolation import isolated

CHECKS = (
    "start_up",
    "sampler_against_trainer",
    "tree_against_flat",
    "sft",
    "grpo_update",
    "resuming",
    "merged_export",
    "fp8_export",
    "memory_plan",
    "step_against_trl",
)
_MOST_SECONDS = 8 * 60
_HUNG_SECONDS = 4 * 60
_ROOT = Path(__file__).parents[2]

Worker = Callable[[list[str], bool, Path], None]


def work(names: list[str], tiny: bool, folder: Path) -> None:
    """Leaves a file for each check that reaches a verdict."""
    from benchmarks.gpu import checks
    from benchmarks.gpu.rig import Rig

    rig = Rig(tiny, folder)
    for name in names:
        console.say(f"Checking {name}.")
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        started = time.monotonic()
        with rig.watching_memory():
            verdict = getattr(checks, name)(rig)
        seconds = round(time.monotonic() - started, 1)
        record = {"ok": bool(verdict.ok), "detail": verdict.detail, "seconds": seconds}
        figures = verdict.figures | ({"peak_gib": rig.peak_gib} if rig.peak_gib else {})
        (folder / f"{name}.json").write_text(json.dumps(record | {"figures": figures}))
    faulthandler.cancel_dump_traceback_later()


def accept(names: list[str], tiny: bool, folder: Path, worker: Worker = work) -> dict[str, Any]:
    """Returns `ok`, `device`, `checks` and `figures`."""
    started = time.monotonic()
    search_path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": search_path}
    while left := [name for name in names if not (folder / f"{name}.json").exists()]:
        try:
            isolated(worker, left, tiny, folder, variables=variables)
        except (InputError, RunError) as error:
            if isinstance(error, InputError) and not (folder / "device.txt").exists():
                raise
            for name in [name for name in left if not (folder / f"{name}.json").exists()][:1]:
                print(f"{name} failed: {error}", file=sys.stderr)
                (folder / f"{name}.json").write_text(json.dumps({"ok": False, "detail": str(error), "figures": {}}))
    checks = [{"name": name} | json.loads((folder / f"{name}.json").read_text()) for name in names]
    found = [check.pop("figures") for check in checks]
    figures = {name: value for some in found for name, value in some.items()}
    if peaks := [some["peak_gib"] for some in found if "peak_gib" in some]:
        figures["peak_gib"] = max(peaks)
    figures["seconds"] = seconds = round(time.monotonic() - started)
    if not tiny:
        checks.append({"name": "in_time", "ok": seconds < _MOST_SECONDS, "detail": f"{seconds} of {_MOST_SECONDS} s"})
    device = (folder / "device.txt").read_text() if (folder / "device.txt").exists() else "unknown"
    return {"ok": all(check["ok"] for check in checks), "device": device, "checks": checks, "figures": figures}
