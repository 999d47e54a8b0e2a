"""An endpoint as the teacher, against a server of our own on the loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from localrl.envs.household.world import Errand
from localrl.runs.logs import read_episodes
from tests.support.commands import localrl


def next_command(messages):
    """Wins the errands that say where the item is."""
    errand = Errand.read(messages[1]["content"])
    plan = [
        f"go {errand.told or 'desk'}",
        f"take {errand.item}",
        f"go {errand.destination}",
        f"{errand.kind} {errand.item}",
    ]
    return plan[min(len(messages) // 2 - 1, 3)]


@pytest.fixture
def endpoint():
    state = SimpleNamespace(requests=[], keys=set(), status=200)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request)
            state.keys.add(self.headers["Authorization"])
            command = next_command(request["messages"])
            message = {"role": "assistant", "content": f"<think>Hmm.</think>\nAction: {command}"}
            if "tools" in request:
                function = {"name": "act", "arguments": json.dumps({"command": command})}
                calls = [{"id": "x", "type": "function", "function": function}]
                message = {"role": "assistant", "tool_calls": calls * (1 + request.get("parallel_tool_calls", True))}
            body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
            self.send_response(state.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        teacher = f"sft.teacher={{base_url: 'http://127.0.0.1:{server.server_port}/v1', model: big}}"
        state.overrides = [
            teacher,
            "sft.demonstrations=16",
            "model.max_length=2048",
            "agent.max_reply_tokens=99",
            "grpo=null",
            "eval=null",
        ]
        yield state
        server.shutdown()


@pytest.mark.parametrize("style", ["text", "tools"])
def test_an_endpoint_teaches_and_its_key_is_never_stored(endpoint, tiny_recipe, tmp_path, monkeypatch, style):
    monkeypatch.setenv("TEACHER_KEY", "very-secret")
    overrides = [*endpoint.overrides, f"agent.actions={style}", "sft.teacher.api_key_env=TEACHER_KEY"]
    assert localrl("run", tiny_recipe, *overrides, "--out", tmp_path).exit_code == 0
    assert any(episode.won for episode in read_episodes(tmp_path / "episodes/demonstrations-000001.jsonl"))
    assert (tmp_path / "sft/adapter").is_dir()
    assert endpoint.keys == {"Bearer very-secret"}
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    if style == "tools":
        call, result = endpoint.requests[-1]["messages"][-2:]
        assert result["tool_call_id"] == call["tool_calls"][0]["id"]


@pytest.mark.parametrize(
    ("status", "code", "cause"), [(401, 2, "refused the key"), (404, 2, "no model"), (400, 1, "in a row")]
)
def test_a_failing_endpoint_stops_the_run_before_the_model_loads(
    endpoint, tiny_recipe, tmp_path, monkeypatch, status, code, cause
):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-service")
    endpoint.status = status
    result = localrl("run", tiny_recipe, *endpoint.overrides, "--out", tmp_path)
    assert result.exit_code == code
    assert cause in result.stderr
    assert "Loading" not in result.stderr
    assert endpoint.keys == {"Bearer no-key"}
    endpoint.status = 200
    assert localrl("run", tiny_recipe, *endpoint.overrides, "sft.teacher.model=other", "--out", tmp_path).exit_code == 0
