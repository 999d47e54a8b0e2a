"""The settings of export."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator

from localrl.recipe.section import Section


class ExportSettings(Section):
    to: list[str] = Field(["gguf"], min_length=1, description="The builds: presets by name, or YAML files of your own.")
    merge_base: Literal["auto", "original", "dequantized"] = Field(
        "auto", description="The weights that the adapter is added to. `auto` takes whichever measures nearer."
    )
    check: bool = Field(True, description="Load each build and compare it with the trained model.")
    enforce_kl: bool = Field(True, description="Fail a build whose KL is over its limit. Off, KL is only reported.")
    check_tokens: int = Field(2048, ge=64, description="How many tokens of the run's own prompts the check reads.")
    play: int = Field(0, ge=0, description="Evaluation tasks that the check plays with each build.")
    ollama_name: str | None = Field(None, description="Register the Ollama build under this name, in a running Ollama.")
    hub_repo: str | None = Field(None, description="Push to this Hugging Face repository. A new one is private.")
    allow_public: bool = Field(False, description="Push even if that repository is public.")
    converter: str | None = Field(None, description="A llama.cpp source folder. Null fetches the matching one, once.")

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
