"""A GGUF file in llama.cpp, through its C interface.

llama-cpp-python's own class keeps the logits of every position or of none, and copies quantized weights into memory.
"""

import ctypes
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from localrl.errors import InputError, RunError
from localrl.records import Tokens

try:
    import llama_cpp as lib
except ImportError:
    raise InputError("GGUF files need the gguf extra. In localrl's folder: pip install '.[gguf]'.") from None

_BATCH = 512
_errors: deque[str] = deque(maxlen=2)


def _keep_errors(level: int, text: bytes, _: Any) -> None:
    if level == 4:  # GGML_LOG_LEVEL_ERROR
        _errors.append(text.decode(errors="replace").strip())


_log = lib.llama_log_callback(_keep_errors)
lib.llama_log_set(_log, None)
lib.llama_backend_init()


def has_gpu() -> bool:
    return bool(lib.llama_supports_gpu_offload())


def added_bos(path: Path) -> str:
    """The token that the file's vocabulary puts before any prompt, if there is one."""
    model = _load(path, vocab_only=True)
    try:
        tokenizer = GgufTokenizer(model, path.name)
        return tokenizer.bos_token if tokenizer.adds_bos else ""
    finally:
        lib.llama_model_free(model)


def _load(path: Path, **changes: bool) -> Any:
    _errors.clear()
    options = lib.llama_model_default_params()
    for name, value in changes.items():
        setattr(options, name, value)
    if model := lib.llama_model_load_from_file(os.fsencode(path), options):
        return model
    raise InputError(f"llama.cpp cannot load {path.name}. {' '.join(_errors)}")


class GgufModel:
    """A GGUF model, loaded in llama.cpp with the cache of one sequence."""

    def __init__(self, path: Path, length: int, repack: bool = True) -> None:
        """Repacked weights are faster on a CPU. Without, they stay mapped from the file and need no memory."""
        self._model = _load(path, use_extra_bufts=repack)
        options = lib.llama_context_default_params()
        options.n_ctx, options.n_batch = length, _BATCH
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = lib.llama_init_from_model(self._model, options)
        if not self._context:
            lib.llama_model_free(self._model)
            raise InputError(f"llama.cpp cannot run {path.name}. {' '.join(_errors)}")
        self._batch = lib.llama_batch_init(_BATCH, 0, 1)
        self._cached: list[int] = []
        self.tokenizer = GgufTokenizer(self._model, path.name)

    def close(self) -> None:
        lib.llama_batch_free(self._batch)
        lib.llama_free(self._context)
        lib.llama_model_free(self._model)

    def logits(self, ids: Sequence[int], places: Sequence[int]) -> torch.Tensor:
        """[places, vocabulary], for rising places. What `ids` shares with the last call's is not computed again."""
        kept = Tokens.after(self._cached, list(ids[: places[0]]), []).kept
        memory = lib.llama_get_memory(self._context)
        if kept < len(self._cached) and not lib.llama_memory_seq_rm(memory, 0, kept, -1):
            lib.llama_memory_clear(memory, True)  # A recurrent layer cannot step back.
            kept = 0
        starts = range(kept, len(ids), _BATCH)
        rows = [row for start in starts for row in self._decode(ids[start : start + _BATCH], start, set(places))]
        self._cached = list(ids)
        return torch.from_numpy(np.stack(rows))

    def _decode(self, ids: Sequence[int], start: int, places: set[int]) -> Iterator[Any]:
        batch = self._batch
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index], batch.logits[index] = token, start + index, start + index in places
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        if lib.llama_decode(self._context, batch):
            raise RunError(f"llama.cpp could not compute a batch. {' '.join(_errors)}")
        for index in range(len(ids)):
            if start + index in places:
                pointer = lib.llama_get_logits_ith(self._context, index)
                yield np.ctypeslib.as_array(pointer, (len(self.tokenizer),)).copy()


class GgufTokenizer:
    """The file's own vocabulary and template, with as much of a transformers tokenizer as `ChatFormat` needs."""

    def __init__(self, model: Any, name: str) -> None:
        self._vocabulary = vocabulary = lib.llama_model_get_vocab(model)
        self.name_or_path = name
        self.chat_template = (lib.llama_model_chat_template(model, None) or b"").decode()
        self.eos_token_id, bos = lib.llama_vocab_eos(vocabulary), lib.llama_vocab_bos(vocabulary)
        self.bos_token, self.eos_token = (
            self.decode([token]) if token >= 0 else "" for token in (bos, self.eos_token_id)
        )
        self.adds_bos = bool(lib.llama_vocab_get_add_bos(vocabulary))
        added = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED
        special = [token for token in range(len(self)) if lib.llama_vocab_get_attr(vocabulary, token) & added]
        control = {t for t in special if lib.llama_vocab_get_attr(vocabulary, t) & lib.LLAMA_TOKEN_ATTR_CONTROL}
        self.added_tokens_decoder = {
            token: SimpleNamespace(content=self.decode([token]), special=token in control) for token in special
        }
        self.stop_ids = {token for token in {*special, self.eos_token_id} if lib.llama_vocab_is_eog(vocabulary, token)}

    def __len__(self) -> int:
        return int(lib.llama_vocab_n_tokens(self._vocabulary))

    def __call__(self, text: str, add_special_tokens: bool, **_: Any) -> dict[str, list[int]]:
        data = text.encode()
        ids = (lib.llama_token * (len(data) + 4))()
        count = lib.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), add_special_tokens, True)
        return {"input_ids": ids[:count]}

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        buffer, pieces = ctypes.create_string_buffer(1024), []
        for token in ids:
            size = lib.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
            pieces.append(buffer.raw[:size])
        return b"".join(pieces).decode(errors="replace")

    def get_chat_template(self) -> str:
        return str(self.chat_template)

    def apply_chat_template(self, messages: Any, tokenize: bool, **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        return str(render_jinja_template([messages], chat_template=self.chat_template, **tokens, **options)[0][0])
