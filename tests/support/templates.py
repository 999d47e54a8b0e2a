"""Real chat templates, and small tokenizers that have their control tokens."""

import io
import re

import transformers
from tokenizers import AddedToken

from localrl.chat.named_templates import read_template
from tests.support.models import llama_cpp_models, small_tokenizer

NEMO, MISTRAL_7B = "mistralai-Mistral-Nemo-Instruct-2407", "mistral-7b"
_TAG = re.compile(r"<[|\uff5c][^\s<>']*>|<\w+\|>|</?(?:think|tool_call|tool_response|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]")
_TEXT = "When is high tide at Marlow Quay? Three boats carry four oars each. You teach sailing. user model assistant"
_TURNS = "{% for m in messages %}START{{ m.role }}AFTER{{ m.content }}END{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}STARTassistantAFTER{% endif %}"
_MARKS = {"phi4": ("<|im_start|>", "<|im_sep|>", "<|im_end|>"), "phi4-mini": ("<|", "|>", "<|end|>")}
"""Neither TRL nor llama.cpp ships these two templates."""


def template_of(name):
    """One of TRL's, or of llama.cpp's if its name has a hyphen."""
    if name == MISTRAL_7B:  # Version 0.3 has Nemo's template, with a space after each tag.
        spaced = re.sub(r'"(\[INST\]|\[TOOL_CALLS\])', r'"\1 ', template_of(NEMO))
        return spaced.replace('message["content"] + eos_token', '" " + message["content"] + eos_token')
    if name in _MARKS:
        start, after, end = _MARKS[name]
        return (_TURNS + _PROMPT).replace("START", start).replace("AFTER", after).replace("END", end)
    return (llama_cpp_models() / "templates" / f"{name}.jinja").read_text() if "-" in name else read_template(name)


def tags_in(template):
    roles = ["<|system|>", "<|user|>", "<|assistant|>"] * ("<|end|>" in template)
    return sorted({tag for tag in _TAG.findall(template) if "{" not in tag} | set(roles))


def with_template(tokenizer, template, **special):
    tokenizer.add_special_tokens(special)
    tags = [tag for tag in tags_in(template) if tag not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens([AddedToken(tag, normalized=False, special=True) for tag in tags])
    tokenizer.chat_template = template
    return tokenizer


def template_tokenizer(template):
    return with_template(small_tokenizer([_TEXT]), template, bos_token="<s>", eos_token="</s>")


def sentencepiece_tokenizer(template, folder, vocabulary):
    """It leaves `tokenizer.model` in the folder, where the published models have theirs."""
    from sentencepiece import SentencePieceTrainer

    as_gemma = vocabulary == "gemma"
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3} if as_gemma else {}
    SentencePieceTrainer.train(
        sentence_iterator=iter([_TEXT]),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not as_gemma,
        user_defined_symbols=[*tags_in(template), *["<mask>", "\n"] * as_gemma],
        minloglevel=2,
        **names,
    )
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    kind = transformers.GemmaTokenizer if as_gemma else transformers.LlamaTokenizer
    return with_template(kind.from_pretrained(folder, legacy=vocabulary == "phi"), template)
