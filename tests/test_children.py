"""Child processes end with their parent."""

import os
import signal
import subprocess
import sys

import pytest

from localrl.isolation import child

HOLDING = '#!/bin/sh\n[ "$1" = list ] && exit 0\nexec >"$PIPE"\n(sleep 60; echo outlived) &\necho started\nwait\n'
"""A program that starts another. Both hold a pipe, whose reader sees its end once neither is left."""
STARTS = {
    "ollama serve": "from localrl.export.ollama.server import private_ollama\nwith private_ollama(folder): input()",
    "the converter": """
from localrl.export.converter import convert
(folder / "config.json").write_text('{"model_type": "llama"}')
(folder / "convert.py").write_text("import os; os.system('ollama')")
convert(folder / "convert.py", folder, folder / "out.gguf", "name")
""",
    "a function": "import os\nfrom localrl.isolation import isolated\nisolated(os.system, 'ollama')",
}


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "ollama").write_text(HOLDING)
    (tmp_path / "ollama").chmod(0o755)
    os.mkfifo(tmp_path / "pipe")
    return os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PIPE": str(tmp_path / "pipe")}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("start", STARTS)
def test_no_process_is_left_after_a_signal(environment, tmp_path, start, ending):
    program = f"from pathlib import Path\nfolder = Path({str(tmp_path)!r})\n{STARTS[start]}"
    with (
        subprocess.Popen([sys.executable, "-c", program], env=environment, stdin=subprocess.PIPE) as parent,
        (tmp_path / "pipe").open() as pipe,
    ):
        assert pipe.readline() == "started\n"
        parent.send_signal(ending)
        assert (parent.wait(), pipe.read()) == (-ending, "")


def test_no_process_is_left_after_the_block(environment, tmp_path):
    with child(["ollama"], env=environment):
        pipe = (tmp_path / "pipe").open()
        assert pipe.readline() == "started\n"
    with pipe:
        assert pipe.read() == ""
