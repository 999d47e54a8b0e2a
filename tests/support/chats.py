"""The chat format of each model family."""

import copy
from functools import cache

from transformers import AutoTokenizer

from localrl.chat.format import ChatFormat
from tests.support.models import SMOL, family_tokenizer

FAMILIES = ["qwen3", "qwen3.5", "llama3.1", "smollm2"]


@cache
def tokenizer_of(family):
    return AutoTokenizer.from_pretrained(SMOL) if family == "smollm2" else family_tokenizer(family)


@cache
def chat_of(family, thinking=False):
    return ChatFormat(copy.copy(tokenizer_of(family)), thinking, tools=True)
