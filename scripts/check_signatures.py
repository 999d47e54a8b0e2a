"""Checks our calls into Unsloth and vLLM against the source of the pinned releases, with no GPU and no installation.

It shows that each name exists and each argument is taken by name, and nothing of how they behave.
"""

import ast
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from localrl.export.converter import cache_folder

ROOT = Path(__file__).parents[1]
OURS = ("models/unsloth.py", "sampling/vllm.py", "export/check/in_vllm.py")
CALLS = {
    "from_pretrained": ["unsloth/models/loader.py FastLanguageModel.from_pretrained"],
    "get_peft_model": ["unsloth/models/llama.py FastLlamaModel.get_peft_model"],
    "load_lora": ["unsloth_zoo/vllm_utils.py load_lora"],
    "fast_generate": ["vllm/entrypoints/llm.py LLM.generate"],
    "engine.generate": ["vllm/entrypoints/llm.py LLM.generate"],
    "vllm_engine.sleep": ["vllm/entrypoints/llm.py LLM.sleep"],
    "SamplingParams": ["vllm/sampling_params.py SamplingParams"],
    "LLM": ["vllm/entrypoints/llm.py LLM.__init__", "vllm/engine/arg_utils.py EngineArgs"],
}
"""By the end of what we call: its definition, and then any that it passes further keywords to."""
FOR_PEFT = {"rank_pattern", "alpha_pattern"}
FIELDS = {
    "vllm/outputs.py CompletionOutput": ["token_ids", "logprobs"],
    "vllm/outputs.py RequestOutput.__init__": ["prompt_token_ids", "outputs"],
    "vllm/logprobs.py Logprob": ["logprob"],
    "vllm/config/model.py ModelConfig": ["max_model_len", "enable_sleep_mode"],
    "vllm/inputs/llm.py TokensPrompt": ["prompt_token_ids"],
}
SWITCHES = r"\b(?:_unsloth_|UNSLOTH_|VLLM_)\w+|(?<=_model\.)\w+|\bllm_engine\b"


def pinned_sources() -> dict[str, str]:
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sources: dict[str, str] = {}
    for pin in (pin for pin in extras["unsloth"] + extras["vllm"] if "==" in pin):
        folder = cache_folder() / "wheels" / pin
        if not any(folder.glob("*.whl")):
            download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", str(folder), pin]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with ZipFile(next(folder.glob("*.whl"))) as wheel:
            sources |= {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}
    return sources


def parameters(sources: dict[str, str], place: str) -> tuple[list[str], int]:
    """A function's parameters or a class's fields, and how many must be given."""
    file, qualified = place.split()
    body = ast.parse(sources[file]).body
    for name in qualified.split("."):
        node = [n for n in body if isinstance(n, ast.ClassDef | ast.FunctionDef) and n.name == name][-1]
        body = node.body
    if isinstance(node, ast.ClassDef):
        return [ast.unparse(field.target) for field in body if isinstance(field, ast.AnnAssign)], 0
    positional = [argument.arg for argument in node.args.args]
    bound = int(positional[0] == "self" or node.name == "load_lora")  # Unsloth binds the model to that one.
    required = len(positional) - len(node.args.defaults) - bound
    return positional[bound:] + [argument.arg for argument in node.args.kwonlyargs], required


def problems(ours: str, sources: dict[str, str]) -> Iterator[str]:
    calls = [node for node in ast.walk(ast.parse(ours)) if isinstance(node, ast.Call)]
    for ending, places in CALLS.items():
        (own, required), *further = (parameters(sources, place) for place in places)
        ours_here = [call for call in calls if f".{ast.unparse(call.func)}".endswith(f".{ending}")]
        if not ours_here:
            yield f"{ending} is listed here, but no longer called"
        for call in ours_here:
            left = own[len(call.args) :]
            keywords = {str(keyword.arg) for keyword in call.keywords}
            taken = {*left, *(name for names, _ in further for name in names), *FOR_PEFT}
            yield from (f"{ending} takes no {name}" for name in sorted(keywords - taken))
            yield from (f"{ending} needs {name}" for name in own[len(call.args) : required] if name not in keywords)
    for place, fields in FIELDS.items():
        yield from (f"{place} has no {field}" for field in fields if field not in parameters(sources, place)[0])
    for name in sorted(set(re.findall(SWITCHES, ours))):
        if not any(name in source and re.search(rf"\b{name}\b", source) for source in sources.values()):
            yield f"neither library knows {name}"


def our_source() -> str:
    return "\n".join((ROOT / "src/localrl" / file).read_text() for file in OURS)


if __name__ == "__main__":
    if found := list(problems(our_source(), pinned_sources())):
        sys.exit("\n".join(found))
    print("Our calls fit the pinned Unsloth and vLLM.")
