"""The Modelfile."""

import re

from localrl.chat.format import ChatFormat
from localrl.export.ollama.template import find_family, go_string, go_template
from localrl.export.presets import Parameter, Preset

_QUOTED = re.compile(r'""".*?"""[ \t]*$', re.DOTALL | re.MULTILINE)


def stop_words(chat: ChatFormat) -> list[str]:
    return [chat.tokenizer.decode([token]) for token in sorted(chat.stop_ids)]


def modelfile(
    gguf: str,
    chat: ChatFormat,
    preset: Preset,
    thinks: bool,
    bos: str,
    defaults: dict[str, Parameter],
    system: str = "",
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
    # A Modelfile has no escapes, and its reader drops what is not printable. Other texts go in the template.
    if system and '"""' not in system and system.replace("\n", "").isprintable():
        lines.append(f'SYSTEM """{system}"""')
        system = ""
    return "\n".join([*lines, f'TEMPLATE """{preset.template or go_template(chat, thinks, bos, system)}"""', ""])


def instructions(text: str) -> str:
    """A Modelfile less its texts, whose lines are no instructions."""
    return _QUOTED.sub('""', text)


def default_system(text: str, trained: str) -> str:
    """The system message that a Modelfile should give where a request has none. One with no such text gives none."""
    has_one = re.search("^SYSTEM ", instructions(text), re.MULTILINE) or go_string(trained) in text
    return trained if has_one else ""
