"""Small real models and real tokenizers, built on the spot."""

import sys
from importlib import metadata
from pathlib import Path

import torch
import transformers
import trl
from filelock import FileLock
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from localrl.chat.format import ChatFormat
from localrl.data.conversations import from_episode
from localrl.data.examples import tokenize
from localrl.export.converter import cache_folder, fetch_source, find_converter
from localrl.harness.experience import Experience
from localrl.models.packing import segments
from localrl.models.policy import Policy
from localrl.recipe.model import ModelSettings
from localrl.rollout.agents.expert import ExpertAgent
from localrl.train.sft import collate
from tests.support.playing import household_engine

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_FAMILIES = {
    "qwen3": ("qwen2", "qwen3", "<|im_end|>", _QWEN_TAGS),
    "qwen3.5": ("qwen35", "qwen3_5_think", "<|im_end|>", _QWEN_TAGS),
    "llama3.1": ("llama-bpe", "llama3_1", "<|eot_id|>", []),
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def llama_cpp_models():
    """llama.cpp's folder of vocabularies and templates."""
    version = metadata.version("llama-cpp-python")
    folder = cache_folder() / f"test-models-{version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            vocabularies = (f"models/ggml-vocab-{entry[0]}.gguf" for entry in _FAMILIES.values())
            fetch_source(version, ("models/templates", *vocabularies), folder)
    return folder / "models"


def family_tokenizer(family):
    """The family's real template, as TRL ships it, over the vocabulary that llama.cpp ships for it."""
    vocabulary, template, eos, tags = _FAMILIES[family]
    built = llama_cpp_models() / f"tokenizer-{vocabulary}.json"
    with FileLock(f"{built}.lock"):
        if not built.is_file():
            _from_gguf(built.with_name(f"ggml-vocab-{vocabulary}.gguf")).save(str(built))
    # Llama 3.1 gave names to two of Llama 3's reserved tokens.
    named = built.read_text().replace("<|reserved_special_token_4|>", "<|eom_id|>")
    core = Tokenizer.from_str(named.replace("<|reserved_special_token_5|>", "<|python_tag|>"))
    core.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    bos = {}
    if family == "llama3.1":
        bos = {"bos_token": "<|begin_of_text|>"}
        core.post_processor = processors.TemplateProcessing(
            single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", core.token_to_id("<|begin_of_text|>"))]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, **bos)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    return tokenizer


def read_gguf(path, mode="r"):
    sys.path.insert(0, str(find_converter(None).parent / "gguf-py"))
    try:
        from gguf import GGUFReader
    finally:
        sys.path.pop(0)
    return GGUFReader(path, mode).fields


def _from_gguf(path):
    fields = read_gguf(path)
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type", "merges"))
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [tuple(m.split(" ")) for m in merges]))
    is_llama = fields["tokenizer.ggml.pre"].contents() == "llama-bpe"
    core.model.ignore_merges = is_llama
    split = pre_tokenizers.Split(Regex(_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|") if is_llama else _WORDS), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([token for token, kind in zip(tokens, kinds, strict=True) if kind == 3])
    return core


def small_tokenizer(texts):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=640, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=CHATML
    )


def random_model(architecture, tokenizer, folder=None, **changes):
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if architecture == "qwen3_5_text":
        sizes |= {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 32,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
        }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return model


def build_apprentice(folder):
    """A two-layer Llama that has learned enough of the household to win most tasks, with the teacher's habits."""
    engine = household_engine(houses=1)
    tasks = engine.spec.env.tasks("train")
    experience, episodes = Experience(), []
    for lap in range(12):
        batch = engine.play([(t, 1000 * lap + i) for i, t in enumerate(tasks)], ExpertAgent(engine.spec), experience)
        experience = engine.learn(experience, batch)
        episodes += [episode for episode in batch if episode.won]
    texts = [f"{e.system} {e.opening} system\nuser\nassistant" for e in episodes]
    texts += [f"{turn.message['content']}\n{turn.observation}" for e in episodes for turn in e.turns]
    tokenizer = small_tokenizer(texts)
    examples = tokenize([from_episode(e, engine.spec) for e in episodes], ChatFormat(tokenizer), 1024)
    model = random_model("llama", tokenizer, initializer_range=0.05)
    steps = 400
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        batch = collate([segments(examples[i])[0] for i in torch.randint(len(examples), (8,))], share=False)
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tuned_policy(folder, share=True, **settings):
    """A float32 policy whose adapter already matters."""
    policy = Policy(ModelSettings(name=str(folder), **{"precision": "float32", "lora_rank": 4} | settings))
    perturb(policy)
    policy.shares_prefixes = share
    return policy


def perturb(policy, seed=0, size=0.01):
    generator = torch.Generator().manual_seed(seed)
    policy.set_weights({k: w + size * torch.randn(w.shape, generator=generator) for k, w in policy.weights().items()})


def gradient(policy):
    """The adapter's gradient as one vector, which is then cleared."""
    flat = torch.cat([parameter.grad.flatten() for parameter in policy.parameters().values()])
    policy.model.zero_grad()
    return flat


def relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


def reference_logprobs(policy, prompt, reply, temperature=1.0):
    """From the model's own forward pass over one sequence, with none of our packing or caching."""
    with torch.no_grad():
        logits = policy.model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1)[range(len(reply)), reply]
