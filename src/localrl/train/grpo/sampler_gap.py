"""Stops a run whose sampler no longer agrees with its trainer, before it learns from numbers that are wrong."""

from collections.abc import Sequence
from statistics import median

from localrl.errors import RunError

_STEPS = 3
_GROWTH = 5


def require_agreement(gaps: Sequence[float], rounding: float, allowed: float | None) -> None:
    """`gaps` has the mean gap in log-probs of each step so far, and `rounding` is the most that arithmetic explains.

    A gap within that can still be a fault, if it has grown and stays there. `allowed` replaces both tests.
    """
    limit = allowed or rounding
    start, recent = gaps[:_STEPS], gaps[_STEPS:][-_STEPS:]
    if not gaps[-1] <= limit:
        finding = f"differ by {gaps[-1]:.2g} a token, over the limit of {limit:.2g}"
    elif not allowed and len(recent) == _STEPS and min(recent) > max(_GROWTH * median(start), rounding / _GROWTH):
        finding = f"have drifted apart, from {median(start):.2g} a token at the start to {gaps[-1]:.2g}"
    else:
        return
    raise RunError(
        f"The sampler's and the trainer's log-probs {finding}. Episodes may be coming from another model than the one "
        "being trained, so this step was not saved. Resume on the plain path with model.backend=transformers "
        "model.share_prefixes=false, or accept the gap with grpo.max_sampler_gap."
    )
