"""The one place that touches PyTorch's private names. Most are here because the public way costs microseconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

_C: Any = torch._C  # whose type stubs lack some of these
_included_keys = torch._C._dispatch_tls_local_include_set
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_ALWAYS_INCLUDED = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
_INTERCEPTING = ~(_ALWAYS_INCLUDED | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)).raw_repr()

# Allocates (shape, strides, dtype) on the current GPU.
empty_on_gpu: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
# Takes a GPU's index. A build without CUDA lacks it, and never needs it.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def is_intercepted() -> bool:
    """Whether torch.compile, a tracer, a dispatch mode, a function transform or forward-mode AD is watching."""
    return _is_dynamo_compiling() or _included_keys().raw_repr() & _INTERCEPTING != 0 or forward_ad._current_level >= 0


def is_in_func_grad() -> bool:
    """Whether this runs inside torch.func.grad, or a transform that is built on it."""
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key() == torch._C._functorch.TransformType.Grad for each in transforms)


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values until the dispatcher has resolved it."""
    return tensor.is_neg() or tensor._is_zerotensor()


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for use outside torch.func. The public one inspects `forward`'s signature on every call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _C._is_alias_of(first, second)


def pin_storage_offset(tensor: torch.Tensor) -> None:
    """Makes a fake view's offset a constant if it follows from dynamic sizes. Inductor would write the view at 0."""
    offset: Any = tensor.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Symbol:
        node: Any = offset.node
        for symbol in node.expr.free_symbols:
            node.shape_env.evaluate_expr(symbol)


def version_of(tensor: torch.Tensor) -> int:
    """Rises with each write. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def has_values(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, (FakeTensor, FunctionalTensor))
