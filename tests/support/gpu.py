"""A simulated GPU that computes real numbers on the CPU: `with simulated_gpu() as gpu: ...`

Each tensor's storage is marked as being on the GPU or not. `.device` reports the mark, and an operation that mixes the
two kinds raises as CUDA would. `gpu.recording()` lists kernels, reads by the host and uploads. It has none of CUDA's
own kernels, autocast rules or allocator, and it covers only the thread that entered it.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import bitsandbytes  # noqa: F401  It must choose its CPU library before it is told of a GPU.
import torch
import torch.utils.checkpoint
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
Kind = Literal["kernel", "read", "upload", "mask copy"]
_aten = torch.ops.aten
_INDEXED = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_READING = {_aten._local_scalar_dense, _aten.nonzero, _aten._unique2, _aten.equal, _aten.masked_select}
_NO_KERNEL = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten._unsafe_view, _aten.lift_fresh}
_GATHERING = {_aten.index_select, _aten.embedding, _aten.index}
_FROM_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
_CALLERS = ("/src/localrl/", "/site-packages/localrl/", "/transformers/models/", "/peft/")


class Event(NamedTuple):
    """One thing that the GPU was asked to do. A read or an upload makes the host wait for the GPU."""

    kind: Kind
    name: str
    file: str
    """Of the innermost caller in localrl, a transformers model or PEFT."""
    moved: int
    """The bytes that a kernel reads and writes."""


class SimulatedGpu:
    """The state of a simulation."""

    def __init__(self) -> None:
        self.events: list[Event] | None = None
        self.creates_on_gpu = False
        """Where an operation with no tensor among its arguments puts its result."""
        self.in_operator = False

    @contextmanager
    def recording(self) -> Iterator[list[Event]]:
        events: list[Event] = []
        with self.setting("events", events):
            yield events

    @contextmanager
    def setting(self, name: str, value: object) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def record(self, kind: Kind, name: object, touched: Any = ()) -> None:
        if self.events is not None:
            frame = inspect.currentframe()
            while frame and not any(part in frame.f_code.co_filename for part in _CALLERS):
                frame = frame.f_back
            moved = sum(tensor.numel() * tensor.element_size() for tensor in _tensors(touched))
            self.events.append(Event(kind, str(name), Path(frame.f_code.co_filename).name if frame else "", moved))


def _tensors(nested: Any) -> list[torch.Tensor]:
    with torch._C.DisableTorchFunction():
        return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def _on_gpu(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _mark(tensor: torch.Tensor, on_gpu: bool) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().on_gpu = on_gpu  # type: ignore[attr-defined]
    return tensor


def _kind_of(device: Any) -> str:
    return "cuda" if isinstance(device, int) else torch.device(device).type


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, to_gpu: bool) -> torch.Tensor:
        context.to_gpu = to_gpu
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return _mark(tensor.clone(), to_gpu)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _Transfer.apply(gradient, not context.to_gpu), None


class _Devices(TorchFunctionMode):
    """Acts where Python names or asks for a device, which a CPU build of torch would refuse."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if self._gpu.in_operator or (kwargs.get("device") is not None and _kind_of(kwargs["device"]) == "meta"):
            return function(*args, **kwargs)
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(function.__self__, "__name__", "")
            return answers[asked] if asked in answers and _on_gpu(args[0]) else function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._to(function, name, list(args), kwargs)
        device = kwargs.get("device")
        on_gpu = any(map(_on_gpu, _tensors((args, kwargs)))) if device is None else _kind_of(device) == "cuda"
        if device is not None:
            kwargs["device"] = CPU
        if name in _FROM_DATA:
            with self._gpu.setting("creates_on_gpu", False):
                return self._moved(function(*args, **kwargs), on_gpu, name)
        with self._gpu.setting("creates_on_gpu", on_gpu):
            result = self._as_cuda_would(function, name, args, kwargs) if on_gpu else function(*args, **kwargs)
        return _mark(result, on_gpu) if device is not None and isinstance(result, torch.Tensor) else result

    def _as_cuda_would(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name == "tolist":
            self._gpu.record("read", name)
        if function is functional.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            if mask is not None and any(stride % 8 for stride in mask.stride()[:-1]):
                self._gpu.record("mask copy", name, (mask, mask))
        # torch fuses it on CUDA alone. Under CUDA's autocast it would cast its arguments first.
        if name == "rms_norm" and not torch.is_autocast_enabled("cpu"):
            with self._gpu.setting("events", None):
                result = function(*args, **kwargs)
            self._gpu.record("kernel", name, (args, kwargs, result))
            return result
        return function(*args, **kwargs)

    def _to(self, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name != "to":
            return self._moved(args[0], name == "cuda", name)
        to_gpu, first = _on_gpu(args[0]), args[1] if len(args) > 1 else None
        if isinstance(first, torch.Tensor):
            to_gpu = _on_gpu(first)
        elif isinstance(first, str | int | torch.device):
            if _kind_of(first) == "meta":
                return function(*args, **kwargs)
            to_gpu, args[1] = _kind_of(first) == "cuda", CPU
        elif kwargs.get("device") is not None:
            to_gpu, kwargs["device"] = _kind_of(kwargs["device"]) == "cuda", CPU
        return self._moved(function(*args, **kwargs), to_gpu, name)

    def _moved(self, tensor: torch.Tensor, to_gpu: bool, name: str) -> Any:
        if _on_gpu(tensor) == to_gpu:
            return tensor
        self._gpu.record("upload" if to_gpu else "read", name)
        return _Transfer.apply(tensor, to_gpu)


class _Operators(TorchDispatchMode):
    """Checks the arguments of each operator, marks its results, and records it."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._gpu.setting("in_operator", True):
            if function.overloadpacket is _aten.set_:
                return function(*args, **kwargs or {})
            given = _tensors((args, kwargs))
            on_gpu = self._check(function, args, given)
            result = function(*args, **kwargs or {})
            if not function.is_view:
                for tensor in _tensors(result):
                    _mark(tensor, on_gpu)
                if on_gpu:
                    self._record(function, given, result)
            return result

    def _check(self, function: Any, args: Any, given: list[torch.Tensor]) -> bool:
        """Whether it runs on the GPU. CUDA accepts scalars from the host, and indices, which it uploads."""
        if function.overloadpacket is _aten.copy_:
            if _on_gpu(args[0]) != _on_gpu(args[1]) and (args[1].dim() or _on_gpu(args[1])):
                self._gpu.record("upload" if _on_gpu(args[0]) else "read", function)
            return _on_gpu(args[0])
        if not any(map(_on_gpu, given)):
            return not given and self._gpu.creates_on_gpu
        indices = _tensors(args[1]) if function.overloadpacket in _INDEXED and _on_gpu(args[0]) else []
        for index in indices:
            if not _on_gpu(index):
                self._gpu.record("upload", "an index")
            elif index.dtype == torch.bool:
                self._gpu.record("read", "a boolean index")
        for tensor in given:
            if tensor.dim() and not _on_gpu(tensor) and not any(tensor is index for index in indices):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got a CPU tensor")
        return True

    def _record(self, function: Any, given: list[torch.Tensor], result: Any) -> None:
        operator = function.overloadpacket
        if operator in _READING:
            self._gpu.record("read", function)
        elif operator in _GATHERING:  # It reads only what it returns.
            self._gpu.record("kernel", function, (result, result))
        elif operator is _aten.index_copy_:
            self._gpu.record("kernel", function, (given[1:], given[2:]))
        elif operator not in _NO_KERNEL:
            self._gpu.record("kernel", function, (given, result))


class _NoGuard(nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()


@contextmanager
def simulated_gpu(capability: tuple[int, int] = (8, 9), gib: float = 24) -> Iterator[SimulatedGpu]:
    """An RTX 4090 by default. All of its memory always reads as free."""
    gpu = SimulatedGpu()
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "Simulated GPU",
        "get_per_process_memory_fraction": 1.0,
        "mem_get_info": (int(gib * 2**30),) * 2,
        "memory_allocated": 0,
        "memory_reserved": 0,
        "get_rng_state": torch.zeros(1),
        "random.get_rng_state": torch.zeros(1),
    } | dict.fromkeys(("set_device", "empty_cache", "manual_seed_all", "set_rng_state", "random.set_rng_state"))
    start_autocast, run_backward = torch.autocast.__init__, torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def autocast_on_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        start_autocast(self, "cpu", *args, **kwargs)

    def backward_on_gpu(*args: Any, **kwargs: Any) -> Any:
        with gpu.setting("creates_on_gpu", True), _Devices(gpu):  # A function mode is off inside its own call.
            return run_backward(*args, **kwargs)

    replacements = {
        f"torch.cuda.{name}": lambda *_, answer=answer, **__: answer for name, answer in answers.items()
    } | {
        "torch.cuda.device": _NoGuard,
        "torch.cuda.synchronize": lambda *_: gpu.record("read", "synchronize"),
        "torch.autocast.__init__": autocast_on_cpu,
        "torch.autograd._engine_run_backward": backward_on_gpu,
        "torch.utils.checkpoint._infer_device_type": lambda *_: "cpu",
        "accelerate.state.PartialState.default_device": GPU,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # It would load in threads.
        recomputed = torch.utils.checkpoint._allowed_determinism_checks_to_fns  # By default it compares devices too.
        stack.enter_context(mock.patch.dict(recomputed, default=lambda tensor: (tensor.shape, tensor.dtype)))
        stack.enter_context(_Devices(gpu))
        stack.enter_context(_Operators(gpu))
        yield gpu
