"""The settings of export."""

import re
from typing import Any, Literal

from pydantic import field_validator

from localrl.recipe.section import FOLDER, PRESET, Limit, Section, setting


class ExportSettings(Section):
    """Building the trained model for Ollama, llama.cpp or vLLM, and checking the builds."""

    to: list[str] = setting(
        ["gguf"],
        "The [builds](export.md#builds) to make: preset names, or YAML files of your own.",
        PRESET,
        min_length=1,
    )
    merge_base: Literal["auto", "original", "dequantized"] = setting(
        "auto", "The weights that the adapter is merged into. `auto` takes those closer to the trained model."
    )
    check: bool = setting(True, "Load each build and compare it with the trained model.")
    enforce_kl: bool = setting(True, "Fail a build whose KL is over its limit. Off, KL is only reported.")
    check_tokens: int = setting(2048, "How many tokens of the run's own prompts the check reads.", Limit(10**6), ge=64)
    play: int = setting(0, "Evaluation tasks that the check plays with each build.", ge=0)
    ollama_name: str | None = setting(None, "Register the Ollama build under this name, in a running Ollama.")
    hub_repo: str | None = setting(None, "Push to this Hugging Face repository. A new one is private.")
    allow_public: bool = setting(False, "Push even if that repository is public.")
    converter: str | None = setting(None, "A llama.cpp source folder. Null downloads the matching one, once.", FOLDER)

    @field_validator("to", mode="before")
    @classmethod
    def _with_commas(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value

    @field_validator("ollama_name")
    @classmethod
    def _model_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(
            r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", value, re.ASCII
        ):
            raise ValueError("must be a name such as my-agent or my-agent:v2")
        return value
