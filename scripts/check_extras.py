"""Checks that all the extras resolve together for Linux, at the versions in constraints.txt. It installs nothing."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHOWN = ("torch", "transformers", "trl", "peft", "unsloth", "vllm", "vllm-bnb-plugin", "alfworld", "llama-cpp-python")

if __name__ == "__main__":
    options = ["--all-extras", "--constraint", "constraints.txt", "--python-platform", "x86_64-manylinux_2_35"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--python", sys.executable, *options]
    result = subprocess.run([*command, "--no-annotate", "--no-header"], cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    versions = dict(re.findall(r"^([\w.-]+)==(\S+)", result.stdout, re.MULTILINE))
    print("The extras resolve together:", ", ".join(f"{name} {versions[name]}" for name in SHOWN))
