import json
from pathlib import Path

import pytest

from localrl.runs.folder import RunFolder

KEPT = sorted((Path(__file__).parents[1] / "fixtures").glob("release-*/*/summary.json"))


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: path.parent.name)
def test_an_edit_drops_nothing_of_an_old_summary(kept, tmp_path):
    stored = json.loads(kept.read_text()) | {"note": {"a": 1}, "unknown": 2, "comparison": None}
    (tmp_path / "summary.json").write_text(json.dumps(stored))
    with RunFolder(tmp_path).editing_summary() as summary:
        summary.error = "stopped"
    assert json.loads((tmp_path / "summary.json").read_text()) == stored | {"error": "stopped"}
