"""YAML 1.2, in which `off` is a word, `1e-5` is a number and a repeated key is an error."""

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from localrl.errors import InputError


def parse(text: str, source: str, keep_comments: bool = False) -> Any:
    try:
        return YAML(typ="rt" if keep_comments else "safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise InputError(f"{source} is not valid YAML{line}: {error.problem}.") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def dump(content: Any) -> str:
    stream = io.StringIO()
    writer = YAML(pure=True)
    writer.width = 4096
    writer.dump(content, stream)
    return stream.getvalue()
