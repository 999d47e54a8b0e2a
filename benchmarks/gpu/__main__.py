"""The acceptance run for a GPU: checks training, sampling and export on a Qwen3-8B with random NF4 weights.

    python -m benchmarks.gpu [--tiny] [--json]

It needs no network and no model files, and 25 GB of temporary disk. It leaves itself 23 GiB of a larger GPU, to stand
in for an RTX 4090. It has not yet run on a GPU. `--tiny` runs the same code on a tiny model, which a CPU can do.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.supervisor import CHECKS, accept
from localrl.errors import InputError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, and hold no speed to a target")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS, help="run only these")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="localrl-gpu-") as folder:
            result = accept(list(dict.fromkeys(options.checks)), options.tiny, Path(folder))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print(result["device"])
        for check in result["checks"]:
            print(f"{'passed' if check['ok'] else 'FAILED'}  {check['name']}: {check['detail']}")
        print(*(f"{name}: {value}" for name, value in result["figures"].items()), sep="\n")
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
