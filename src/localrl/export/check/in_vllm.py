"""Checks a folder in vLLM, where there is one and a GPU. Not yet run on a GPU.

vLLM runs in a process of its own, `python -m` of this module, as it does not free the GPU's memory.
"""

import json
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from localrl import console
from localrl.export.check.reference import Reference
from localrl.export.check.result import CheckResult
from localrl.isolation import run_child
from localrl.models.streamed import text_config

_LOGPROBS = 512
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): .*")
Likeliest = list[tuple[int, float]]


def can_run_vllm() -> bool:
    return torch.cuda.is_available() and find_spec("vllm") is not None


def check_in_vllm(folder: Path, reference: Reference, max_kl_share: float, result: CheckResult) -> None:
    """Adds to what transformers found, and puts vLLM's figures in place of its."""
    probes = reference.probes
    prefixes = [row[: place + 1] for row, places in zip(probes.rows, probes.places, strict=True) for place in places]
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps(prefixes))
        command = [sys.executable, "-m", __name__, str(folder), str(exchange)]
        process = run_child(command)
        if process.returncode:  # The GPU or the installation is as likely a cause as the build.
            output = f"{process.stdout}\n{process.stderr}"
            with tempfile.NamedTemporaryFile("w", prefix="localrl-", suffix=".log", delete=False) as log:
                log.write(output)
            console.warn(f"vLLM did not start. Its output is in {log.name}")
            cause = _cause(output) or f"it ended with status {process.returncode}."
            result.notes.append(f"It is unchecked in vLLM, which did not start: {cause}")
            return
        answers = json.loads(exchange.read_text())
    size = text_config(str(folder)).vocab_size
    result.runtime = f"{result.runtime}, and vLLM"
    logits = torch.stack([spread(row, size) for row in answers])
    result.judge(reference.compare(logits), reference.kl_base, max_kl_share)


def _cause(output: str) -> str:
    """The last few exceptions. vLLM's engine is another process, and the final one says only that this failed."""
    return " Then ".join(line.strip()[:300] for line in list(dict.fromkeys(_EXCEPTION.findall(output)))[-3:])


def spread(likeliest: Likeliest, size: int) -> torch.Tensor:
    """Log-probs over the vocabulary, with what the likeliest tokens leave shared evenly among the others."""
    tokens, logprobs = (torch.tensor(column) for column in zip(*likeliest, strict=True))
    left = (1 - logprobs.double().exp().sum()).clamp(min=1e-9) / max(size - len(tokens), 1)
    return torch.full((size,), left.log().item()).scatter(0, tokens, logprobs)


def _answer(folder: str, exchange: Path) -> None:
    from vllm import LLM, SamplingParams

    prefixes = json.loads(exchange.read_text())
    free, total = torch.cuda.mem_get_info()
    engine = LLM(
        model=folder,
        max_model_len=max(map(len, prefixes)) + 1,
        max_logprobs=_LOGPROBS,
        gpu_memory_utilization=0.9 * free / total,
        enforce_eager=True,
    )
    sampling = SamplingParams(temperature=0.0, max_tokens=1, logprobs=_LOGPROBS, detokenize=False)
    outputs = engine.generate([{"prompt_token_ids": ids} for ids in prefixes], sampling, use_tqdm=False)
    rows = [[(token, entry.logprob) for token, entry in output.outputs[0].logprobs[0].items()] for output in outputs]
    exchange.write_text(json.dumps(rows))


if __name__ == "__main__":
    _answer(sys.argv[1], Path(sys.argv[2]))
