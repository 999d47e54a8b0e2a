"""Runs tests on a solution's functions from another process. Its exit status is the verdict.

The tests come on standard input, and only plain values cross between the two. So the solution cannot read the tests,
end them early, or pass with an object that equals everything.
"""

import builtins
import ctypes
import json
import operator
import os
import runpy
import subprocess
import sys
import traceback
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, TextIO

_SET_DUMPABLE = 4
_SCALARS: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    float: (float.__repr__, float),
    str: (str.__str__, str),
    complex: (complex.__repr__, complex),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    Decimal: (str, Decimal),
    Fraction: (str, Fraction),
}
_MAPPINGS: tuple[type, ...] = (Counter, OrderedDict, dict)
_SERIES = (list, tuple, set, frozenset, deque)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_SCALARS, *_MAPPINGS, *_SERIES)}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "item": operator.getitem,
    **{function.__name__: function for function in (getattr, setattr, bool, len, str, list)},
}


def encode(value: Any, keep: Callable[[Any], int]) -> Any:
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    for name, kind in _KINDS.items():
        if isinstance(value, kind):
            if kind in _SCALARS:
                return name, _SCALARS[kind][0](value)
            return name, [encode(item, keep) for item in (value.items() if kind in _MAPPINGS else value)]
    return "kept", keep(value)


def decode(content: Any, fetch: Callable[[int], Any]) -> Any:
    if content is None or isinstance(content, bool):
        return content
    name, body = content
    if name == "kept":
        return fetch(body)
    if (kind := _KINDS[name]) in _SCALARS:
        return _SCALARS[kind][1](body)
    items = [decode(item, fetch) for item in body]
    return kind(dict(items) if kind in _MAPPINGS else items)


class RemoteObject:
    """An object in the solution's process. It equals only itself."""

    def __init__(self, request: Callable[..., Any], number: int) -> None:
        vars(self).update(_request=request, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._request("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return self._request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._request("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._request("item", self, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._request("list", self)))

    def __bool__(self) -> bool:
        return self._request("bool", self) is True

    def __len__(self) -> int:
        return int(self._request("len", self))

    def __str__(self) -> str:
        return str(self._request("str", self))


class Solution:
    """The process that runs the model's code, apart from the tests that call it."""

    def __init__(self, path: str) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-I", __file__, path], stdin=pipe, stdout=pipe, text=True)
        self._kept: dict[int, RemoteObject] = {}

    def fetch(self, number: int) -> RemoteObject:
        return self._kept.setdefault(number, RemoteObject(self._request, number))

    def _request(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        request = json.dumps([operation, encode(arguments, _number_of), encode(keywords, _number_of)])
        try:
            assert self._process.stdout
            print(request, file=self._process.stdin, flush=True)
            errors, result, after = decode(json.loads(self._process.stdout.readline()), self.fetch)
        except Exception:
            print("The solution ended before the tests did.", flush=True)
            os._exit(1)  # Not an exception, which a test could catch.
        for ours, theirs in zip(arguments, after, strict=True):  # The solution may have changed them in place.
            if isinstance(ours, list):
                ours[:] = theirs
            elif isinstance(ours, dict | set):
                ours.clear()
                ours.update(theirs)
        if errors:
            kinds = (getattr(builtins, name, None) for name in errors)
            raise next((k for k in kinds if isinstance(k, type) and issubclass(k, Exception)), RuntimeError)(result)
        return result


def _number_of(value: Any) -> int:
    if not isinstance(value, RemoteObject):
        raise TypeError(f"A test cannot pass a {type(value).__name__} to the solution, which is in another process.")
    number: int = vars(value)["_number"]
    return number


def check(request: dict[str, Any]) -> None:
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0, 0, 0, 0)  # The solution cannot read this process's memory or input.
    sys.path += request["packages"]
    names: dict[str, Any] = {"__name__": "tests"}
    exec(request["setup"], names)
    solution = Solution(request["path"]).fetch(0)
    names |= {name: solution[name] for name in request["names"]}
    exec(compile(request["tests"], "tests", "exec"), names)


def serve(path: str, requests: TextIO, replies: TextIO) -> None:
    sys.path.insert(0, path.rpartition("/")[0])
    kept: list[Any] = [runpy.run_path(path, run_name="solution")]

    def keep(value: Any) -> int:
        kept.append(value)
        return next(number for number, known in enumerate(kept) if known is value)

    for line in requests:
        operation, *parts = json.loads(line)
        arguments, keywords = (decode(part, kept.__getitem__) for part in parts)
        try:
            errors, result = [], _OPERATIONS[operation](*arguments, **keywords)
        except Exception as error:
            errors, result = [kind.__name__ for kind in type(error).__mro__], str(error)
        after = [None if argument is kept[0] else argument for argument in arguments]
        print(json.dumps(encode((errors, result, after), keep)), file=replies, flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        channel = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        serve(sys.argv.pop(), *channel)
    else:
        try:
            check(json.load(sys.stdin))
        except BaseException:
            traceback.print_exc(limit=-1)
            sys.exit(1)
