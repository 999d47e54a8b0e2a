"""A Hugging Face Hub of the tests' own, with one model repository."""

import base64
import hashlib
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.support.servers import mock_server

REPO = "me/agent"


@dataclass
class Hub:
    address: str = ""
    private: bool | None = None
    """None while there is no repository."""
    files: dict[str, bytes] = field(default_factory=dict)
    commits: int = 0
    logins: int = 0
    """Opening the repository asks once who the user is."""

    def answer(self, url, body):
        path, commit = unquote(urlsplit(url).path), f"{self.commits:040}"
        self.logins += "whoami" in path
        if path.endswith("/create"):
            asked = json.loads(body)
            if self.private is None:
                self.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            return 200, {"url": f"{self.address}/{REPO}"}
        if path == f"/api/models/{REPO}":
            if self.private is None:
                return 404, {}, {"X-Error-Code": "RepoNotFound"}
            return 200, {"id": REPO, "sha": commit, "private": self.private, "siblings": list(self._listing())}
        if "/resolve/" in path:
            content = self.files[path.partition(f"/resolve/{commit}/")[2]]
            return 200, content, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
        if "/preupload/" in path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | how for file in json.loads(body)["files"]]}
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()[1:]):
                if line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
                else:
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            self.commits += 1
            return 200, {"commitUrl": f"{self.address}/{REPO}/commit/0", "commitOid": "0"}
        return 200, {}

    def _listing(self):
        for name, content in self.files.items():
            large = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
            yield {"rfilename": name} | ({"lfs": large} if name.endswith((".safetensors", ".gguf")) else {})


@contextmanager
def mock_hub():
    hub = Hub()
    with mock_server(hub.answer) as hub.address, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", hub.address)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("HF_TOKEN", "hf-token-of-the-test")
        yield hub
