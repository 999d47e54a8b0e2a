"""The commands that run a build, for the model card and the report."""

import shlex
from typing import Any

from localrl.chat import tool_calls
from localrl.chat.format import ChatFormat
from localrl.export.manifest import BuildEntry

_VLLM_TOOL_PARSERS: dict[tool_calls.Parser | None, str] = {
    tool_calls.parse_tagged_json: "hermes",
    tool_calls.parse_tagged_xml: "qwen3_coder",
    tool_calls.parse_bare_json: "llama3_json",
}


def vllm_parsers(chat: ChatFormat, thinks: bool) -> dict[str, Any]:
    """For a build's entry. vLLM reads no calls and no thoughts unless it is told their form."""
    return {"tool_call_parser": _VLLM_TOOL_PARSERS.get(chat.parser), "reasoning_parser": "qwen3" if thinks else None}


def runtime_command(build: BuildEntry, path: str, max_length: int) -> str:
    if build["format"] == "ollama":
        return shlex.join(["ollama", "create", "my-agent", "--file", f"{path}/Modelfile"])
    if build["format"] == "gguf":
        return shlex.join(["llama-server", "--model", path, "--ctx-size", str(max_length)])
    words = ["vllm", "serve", path, "--max-model-len", str(max_length)]
    if parser := build.get("tool_call_parser"):
        words += ["--enable-auto-tool-choice", "--tool-call-parser", str(parser)]
    if parser := build.get("reasoning_parser"):
        words += ["--reasoning-parser", str(parser)]
    return shlex.join(words)
