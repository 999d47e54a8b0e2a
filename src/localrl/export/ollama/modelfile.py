"""The Modelfile."""

from localrl.chat.format import ChatFormat
from localrl.export.ollama.template import find_family, go_template
from localrl.export.presets import Parameter, Preset


def stop_words(chat: ChatFormat) -> list[str]:
    return [chat.tokenizer.decode([token]) for token in sorted(chat.stop_ids)]


def modelfile(
    gguf: str, chat: ChatFormat, preset: Preset, thinks: bool, bos: str, defaults: dict[str, Parameter]
) -> str:
    """`gguf` is the name of a file in the export's gguf folder."""
    lines = ["# ollama create NAME --file Modelfile", f"FROM ../gguf/{gguf}"]
    if preset.template is None and (parsers := find_family(chat)[1].get("parsers")):
        lines.append(f"PARSER {parsers[thinks]}")
    parameters = defaults | preset.parameters
    own = parameters.pop("stop", [])
    for word in dict.fromkeys([*stop_words(chat), *(own if isinstance(own, list) else [own])]):
        lines.append(f'PARAMETER stop "{word}"')
    lines += [f"PARAMETER {name} {str(value).lower()}" for name, value in parameters.items()]
    return "\n".join([*lines, f'TEMPLATE """{preset.template or go_template(chat, thinks, bos)}"""', ""])
