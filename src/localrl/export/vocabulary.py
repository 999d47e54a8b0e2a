"""What llama.cpp's converter reads of a tokenizer, and transformers does not save."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from localrl.chat.format import ChatFormat

_SENTENCEPIECE = "tokenizer.model"


def complete_vocabulary(folder: Path, base: str, chat: ChatFormat) -> None:
    """For a copy of the merged folder that is to be converted. Gemma 3, Phi-3 and Mistral 7B use SentencePiece."""
    changes: dict[str, Any] = {}
    try:
        original = cached_file(base, _SENTENCEPIECE)
    except OSError:
        if json.loads((folder / "config.json").read_bytes())["model_type"] == "phi3":
            changes["tokenizer_class"] = "GPT2Tokenizer"  # That is how it tells Phi-4 from Phi-3.
    else:
        shutil.copyfile(original, folder / _SENTENCEPIECE)
        added = chat.tokenizer.added_tokens_decoder.items()
        changes["added_tokens_decoder"] = {id: {"content": one.content, "special": one.special} for id, one in added}
        # llama.cpp would put a space after every control token, as only the older tokenizers do.
        after_control = chat.tokenizer.tokenize(f"{chat.end_of_turn}a")[1]
        changes["add_prefix_space"] = after_control.startswith("\N{LOWER ONE EIGHTH BLOCK}")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")
