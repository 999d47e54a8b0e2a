"""Writes a model with random weights that are in NF4 already."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from localrl.models.random_weights import write_random_weights


def write_random_model(config: Any, folder: Path) -> None:
    """The tokenizer is SmolLM2's, which llama.cpp's converter knows."""
    write_random_weights(config, folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
