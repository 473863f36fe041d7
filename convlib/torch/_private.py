"""Every use of PyTorch's private API in the adapter."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OperatorBase, OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.fx.experimental import _config as shape_config
from torch.nn.modules.conv import _ConvNd as ConvNd
from torch.overrides import has_torch_function
from torch.utils import _pytree as pytree

__all__ = [
    "ConvNd",
    "OpOverload",
    "OperatorBase",
    "SingleLevelFunction",
    "enable_single_level_autograd_function",
    "is_fake",
    "pytree",
]

_BASE_TYPES = (Tensor, nn.Parameter, type(None))
_is_tracing: Any = torch.jit.is_tracing  # type: ignore[attr-defined]

try:
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext

    def _has_intercepting_mode() -> bool:
        """Return whether a function mode other than the default-device context is active."""
        modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        return not all(isinstance(mode, DeviceContext) for mode in modes)

except ImportError:  # These private names are only an optimization.

    def _has_intercepting_mode() -> bool:
        return True


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# In PyTorch 2.11, `torch.compile` treats `is_exporting()` as true unless it is forced to evaluate
# the call. This flag has the effect of `torch.compiler.assume_constant_result`, without importing
# the compiler.
vars(_is_exporting)["_dynamo_marked_constant"] = True


def is_intercepted(tensors: Any) -> bool:
    """Return whether a mode, a subclass or a tracer other than Dynamo would intercept a call."""
    return _is_exporting() or is_intercepted_in_thread(tensors)


def is_intercepted_in_thread(tensors: Any) -> bool:
    """Like `is_intercepted`, but ignore the process-wide flag that ``torch.export`` sets."""
    for tensor in tensors:
        if type(tensor) not in _BASE_TYPES:
            return True
    if has_torch_function(tensors) and _has_intercepting_mode():
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    return bool(torch._C._len_torch_dispatch_stack() or _is_tracing())


# Whether this thread is inside `torch.vmap` or another transform of `torch.func`.
is_transforming = torch._C._are_functorch_transforms_active


def _make_key_mask_without(*names: str) -> int:
    mask = -1
    for name in names:
        mask &= ~torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
    return mask


try:
    _get_tensor_keys = torch._C._dispatch_keys
    _get_thread_keys = torch._C._dispatch_tls_local_include_set
    _is_profiling = torch._C._autograd._profiler_enabled
    # Any other dispatch key marks a tensor whose memory does not hold its values (conjugated,
    # sparse, fake, batched), or a thread that is tracing or transforming.
    _SPECIAL_THREAD_KEYS = _make_key_mask_without("BackendSelect", "ADInplaceOrView")
    _SPECIAL_TENSOR_KEYS = _make_key_mask_without(
        "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU",
        "AutocastCUDA",
    )  # fmt: skip
    _HAS_FAST_PATH = hasattr(forward_ad, "_current_level")
except AttributeError:  # These private names are only an optimization.
    _HAS_FAST_PATH = False


# These read the flags of `torch.backends` faster than its properties do.
has_onednn = getattr(torch._C, "_get_mkldnn_enabled", lambda: bool(torch.backends.mkldnn.enabled))
has_cudnn = getattr(torch._C, "_get_cudnn_enabled", lambda: bool(torch.backends.cudnn.enabled))


def is_eager(tensors: Any) -> bool:
    """Return whether `tensors` are ordinary strided tensors, outside any tracer or transform."""
    if not _HAS_FAST_PATH or torch.compiler.is_compiling() or is_intercepted(tensors):
        return False
    if forward_ad._current_level >= 0 or _get_thread_keys().raw_repr() & _SPECIAL_THREAD_KEYS:
        return False
    for tensor in tensors:
        if tensor is not None and _get_tensor_keys(tensor).raw_repr() & _SPECIAL_TENSOR_KEYS:
            return False
    return True


def may_skip_dispatcher(tensors: Any) -> bool:
    """Return whether the dispatcher would only apply autocast and autograd.

    The adapter applies those itself in a fraction of the dispatcher's time.
    """
    return is_eager(tensors) and not _is_profiling()


def will_execute_node(node: Any) -> bool:
    """Return whether the running backward pass executes `node`. ``autograd.grad`` may skip it."""
    try:
        return torch._C._will_engine_execute_node(node)
    except AttributeError:
        return True  # The query is only an optimization.
    except RuntimeError:
        return True  # The query raises only for the leaves passed to `autograd.grad`.


def get_autograd_modes() -> tuple[bool, bool]:
    """Return whether backward mode and forward mode are enabled."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


def set_forward_mode(is_enabled: bool) -> Any:
    return forward_ad._set_fwd_grad_enabled(is_enabled)


@contextmanager
def bypass_autograd(modes: tuple[bool, bool]) -> Iterator[None]:
    """Bypass this level's autograd, and set `modes` (backward, forward) for lower transforms."""
    with (
        torch.set_grad_enabled(modes[0]),
        set_forward_mode(modes[1]),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield


def get_backend_memory_format(input: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """Return the memory format of PyTorch's result for a 2-D or 3-D convolution.

    `options` are the last six arguments of ``aten::convolution``.
    """
    backend = torch._C._select_conv_backend(input, weight, None, *options)
    return torch._C._conv_determine_backend_memory_format(input, weight, backend)


def compute_output_padding(layer: Any, input: Tensor, output_size: Any) -> Any:
    """Return the `output_padding` of `layer` that gives `output_size`, with PyTorch's checks."""
    return layer._output_padding(
        input, output_size, layer.stride, layer.padding, layer.kernel_size, len(layer.stride),
        layer.dilation,
    )  # fmt: skip


def get_padding_widths(layer: Any) -> list[tuple[int, int]]:
    """Return the widths, in axis order, that `layer` passes to ``pad`` for its padding mode.

    They can differ from ``layer.padding`` if either attribute was assigned after construction.
    """
    reversed_widths = layer._reversed_padding_repeated_twice
    return list(zip(reversed_widths[-2::-2], reversed_widths[::-2], strict=True))


# This calls a module with its hooks. It is needed because fx patches `Module.__call__` while any
# thread exports.
call_unpatched_module = nn.Module._wrapped_call_impl


def get_schema_arguments(operator: OpOverload) -> list[Any]:
    return operator._schema.arguments


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def keep_unit_sizes_symbolic() -> Any:
    """Return a context in which export does not specialize an axis whose example size is 1."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def _call_without_guards(function: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    shape_env = getattr(getattr(input, "fake_mode", None), "shape_env", None)
    with shape_env.suppress_guards() if shape_env else nullcontext():
        return function(input, *args, **kwargs)


@contextmanager
def suppress_backend_guards() -> Iterator[None]:
    """Keep export from recording the conditions that select a convolution's kernel and format.

    They depend on the batch size, and they affect only the strides of the result.
    """
    names = ("_select_conv_backend", "_conv_determine_backend_memory_format")
    originals = {name: getattr(torch._C, name) for name in names}
    vars(torch._C).update({name: partial(_call_without_guards, originals[name]) for name in names})
    try:
        yield
    finally:
        vars(torch._C).update(originals)


def get_symbol_name(size: Any) -> str | None:
    """Return the symbol that export created for an input's `size`, even if it has been solved."""
    expression = size.node._expr if isinstance(size, torch.SymInt) else None
    return str(expression) if getattr(expression, "is_Symbol", False) else None


# The following functions import on first use, because SymPy takes a second to load.


def get_example_size(size: Any) -> int | None:
    """Return the value of a `SymInt` for the example, or None if it depends on tensor values."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return None if free_unbacked_symbols(size) else int(size.node.hint)


@lru_cache(maxsize=4096)
def _format_sympy(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def format_expression(size: Any) -> str:
    """Return a `SymInt` as Python source code, which needs `get_expression_globals`."""
    return _format_sympy(size.node.expr)


def get_expression_globals() -> dict[str, Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return dict(SYMPY_INTERP)


def get_size_guards(fake_tensors: Sequence[Any], symbols: Container[str]) -> Iterator[str]:
    """Yield, as Python source code, all that export assumed about the input sizes `symbols`.

    Assumptions about data-dependent sizes are omitted, since they are assertions in the graph.
    """
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    for shape_env in {x.fake_mode.shape_env for x in fake_tensors}:
        for symbol, bounds in shape_env.var_to_range.items():
            if str(symbol) in symbols:
                yield f"{symbol} >= {bounds.lower}" if bounds.lower.is_Integer else "True"
                yield f"{symbol} <= {bounds.upper}" if bounds.upper.is_Integer else "True"
        for guard in chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values()):
            if not free_unbacked_symbols(guard.expr):
                yield _format_sympy(guard.expr)


def get_storage_id(tensor: Tensor) -> int:
    """Return an ID of the storage of `tensor`. Empty storages share an address but not an ID."""
    return int(tensor.untyped_storage()._cdata)
