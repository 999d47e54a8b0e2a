"""The settings of the model, and of how it acts."""

from typing import Literal

from pydantic import Field

from localrl.recipe.section import Section

Backend = Literal["transformers", "unsloth", "vllm"]


class ModelSettings(Section):
    name: str = Field(min_length=1, description="A Hugging Face model name, or a folder.")
    adapter: str | None = Field(None, description="A LoRA adapter folder to continue. Its own rank and alpha apply.")
    quantization: Literal["nf4", "none"] = Field("nf4", description="How the frozen base is stored.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The type that the base computes in. Adapters are always float32."
    )
    lora_rank: int = Field(16, ge=1, description="The rank of the adapter, which covers every linear layer.")
    lora_alpha: int = Field(32, ge=1, description="The adapter's output is scaled by alpha over rank.")
    max_length: int = Field(8192, ge=16, description="The most tokens in a prompt and its reply.")
    token_budget: int = Field(
        4096, ge=16, description="The most tokens in one forward pass of sampling, distillation or GRPO."
    )
    gradient_checkpointing: bool = Field(True, description="Recompute activations: less memory, more time.")
    optimizer: Literal["adamw", "adamw_8bit"] = Field(
        "adamw", description="For every stage. The 8-bit one saves 6 bytes for each of the adapter's weights."
    )
    backend: Literal["auto", Backend] = Field("auto", description="What loads the model, and what samples from it.")
    memory_gib: float | None = Field(None, gt=0, description="The memory that a run plans for. Null is what is free.")
    unpack_gib: float = Field(
        2.0, ge=0, description="A base that takes no more than this is dequantized for a rollout."
    )
    share_prefixes: bool = Field(True, description="Compute shared context once, if the start-up check passes.")


class AgentSettings(Section):
    actions: Literal["text", "tools"] = Field("text", description="A line of text, or the model's own tool calls.")
    thinking: bool = Field(False, description="Let the model think before it acts. Its template must support it.")
    max_reply_tokens: int = Field(128, ge=1, description="A longer reply is cut off and counts as invalid.")
    max_invalid: int = Field(
        5, ge=1, description="This many invalid actions in a row end an episode. Harness calls do not break the row."
    )
    parallel: int = Field(32, ge=1, description="Episodes that are played at once.")
    wait_for_games: bool | None = Field(
        None,
        description="Sample only while no game is busy, so that a run repeats exactly. Null goes by the environment.",
    )
