"""Compares two expressions with math-verify. Only the worker of `answers.py` imports it."""

import logging
import math
import resource
from contextlib import suppress
from typing import Any

import psutil
from latex2sympy2_extended.math_normalization import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

_CPU_SECONDS = 3
_MORE_MEMORY = 256 * 2**20
_DIGITS = 6
_LATEX = LatexExtractionConfig(
    # With `units`, 3t would equal 3.
    normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
)


def equal(expected: str, given: str) -> bool:
    """For a process of its own, which the kernel ends if the reply is one such as 9^9^9^9.

    The library's own limit is an alarm, which works on the main thread alone, bounds no memory, and would make a
    verdict depend on how busy the machine is.
    """
    memory = psutil.Process().memory_info().vms + _MORE_MEMORY
    for limit, most in ((resource.RLIMIT_CPU, _CPU_SECONDS), (resource.RLIMIT_AS, memory)):
        with suppress(ValueError):  # It has a lower one already.
            resource.setrlimit(limit, (most, most))
    return _equal(expected, given)


def _equal(expected: str, given: str) -> bool:
    gold, target = (parse(f"${text}$", [_LATEX], "no_fallback", "first_match", 0) for text in (expected, given))
    return bool(gold and verify(gold, target, _DIGITS + _leading_zeros(gold[0]), timeout_seconds=None))


def _leading_zeros(value: Any) -> int:
    """The library rounds to decimal places, at which all small numbers are equal."""
    try:
        return max(-math.ceil(math.log10(abs(complex(value)))), 0)
    except (TypeError, ValueError, OverflowError):
        return 0


logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its alarm is off.
_equal(r"\frac{\sqrt{2} x^2}{4} + 1", "0.5")  # The parser and SymPy load much on first use, which each fork inherits.
