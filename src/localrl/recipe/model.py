"""The settings of the model, and of how it acts."""

from typing import Literal

from localrl.recipe.section import ADAPTER, MAY_CHANGE, MODEL, TEMPLATE, Limit, Section, setting

Backend = Literal["transformers", "unsloth", "vllm"]


class ModelSettings(Section):
    """The base model, its LoRA adapter, and how they are loaded."""

    name: str = setting(..., "A Hugging Face model name, or a folder.", MODEL, min_length=1)
    adapter: str | None = setting(None, "A LoRA adapter folder to continue. Its own rank and alpha apply.", ADAPTER)
    chat_template: str | None = setting(
        None,
        "A `.jinja` file, or a bundled template such as `chatml` or `qwen3`, "
        "[for a base model](models.md#train-a-base-model). Its control tokens are trained too.",
        TEMPLATE,
        min_length=1,
    )
    quantization: Literal["nf4", "none"] = setting("nf4", "How the frozen base is stored.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "The base model's compute type. Adapters are always float32. `auto` is bfloat16 on a GPU of compute "
        "capability 8 or more and on a CPU with AVX512-BF16 or AMX, float16 with a gradient scaler on an older GPU, "
        "and float32 on other CPUs.",
    )
    lora_rank: int = setting(16, "The rank of the adapter, which covers every linear layer.", Limit(4096), ge=1)
    lora_alpha: int = setting(32, "The adapter's output is scaled by alpha over rank.", ge=1)
    max_length: int = setting(8192, "The most tokens in a prompt and its reply.", ge=16)
    token_budget: int = setting(
        4096,
        "The most tokens in one forward pass of sampling, distillation or GRPO. A longer sequence is never cut. It "
        "does not bound [the KV pool](backends.md#the-kv-pool).",
        MAY_CHANGE,
        ge=16,
    )
    gradient_checkpointing: bool = setting(True, "Recompute activations: less memory, more time.", MAY_CHANGE)
    optimizer: Literal["adamw", "adamw_8bit"] = setting(
        "adamw", "The optimizer of every stage. `adamw_8bit` saves 6 bytes per adapter weight."
    )
    backend: Literal["auto", Backend] = setting(
        "auto", "The library that loads the model and [samples from it](backends.md).", MAY_CHANGE
    )
    memory_gib: float | None = setting(
        None,
        "The memory that a run [plans](hardware.md#estimate-memory-with-localrl-plan) for, and that a GPU's KV pool "
        "is sized by. Null uses what is free.",
        MAY_CHANGE,
        gt=0,
    )
    unpack_gib: float = setting(
        2.0,
        "Dequantize the base model for sampling if it then fits in this many GiB. An 8B model takes 13.",
        MAY_CHANGE,
        ge=0,
    )
    share_prefixes: bool = setting(True, "Compute shared context once, if the start-up check passes.", MAY_CHANGE)


class AgentSettings(Section):
    """How the model acts in an episode."""

    actions: Literal["text", "tools"] = setting(
        "text", "Whether the model acts with a line of text or with tool calls."
    )
    thinking: bool = setting(False, "Let the model think before it acts. Its template must support it.")
    preserve_thinking: bool = setting(
        False,
        "Have Qwen3.5's template keep the thought of every earlier reply, even an empty one, so that "
        "[an episode trains as one sequence](backends.md#models-that-cannot-share-prefixes). Exports keep it too.",
    )
    ollama_form: bool | None = setting(
        None,
        "Show the model its prompts [as Ollama will](export.md#training-for-ollama). Null turns this on for a new "
        "run with tools that has an `ollama` build, or that trains your own agent and has no `export` section, "
        "and where `model.adapter` is in a run that had it on.",
    )
    max_reply_tokens: int = setting(
        128, "A longer reply is cut off and counts as invalid. Thinking counts, and needs 1,000 or so.", ge=1
    )
    max_invalid: int = setting(
        5, "End an episode after this many invalid actions in a row, ignoring harness calls.", ge=1
    )
    parallel: int = setting(
        32,
        "Episodes that run at once, as far as [the KV pool](backends.md#the-kv-pool) has room.",
        MAY_CHANGE,
        Limit(4096),
        ge=1,
    )
    wait_for_games: bool | None = setting(
        None,
        "Wait for every environment step before sampling, so that "
        "[a run repeats exactly](backends.md#reproducibility). Null is true for `household` and `prompts`.",
        MAY_CHANGE,
    )
