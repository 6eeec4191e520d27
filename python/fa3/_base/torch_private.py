"""The one place that touches PyTorch's private names. Most are here because the public way costs microseconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

_C: Any = torch._C  # whose type stubs lack some of these
_is_dynamo_compiling, _is_tracing = torch.compiler.is_dynamo_compiling, _C._is_tracing
_dispatch_modes, _has_function_mode = _C._len_torch_dispatch_stack, _C._is_torch_function_mode_enabled
_is_transforming, _is_included = _C._are_functorch_transforms_active, _C._dispatch_tls_is_dispatch_key_included

# Allocates (shape, strides, dtype) on the current GPU.
empty_on_gpu: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
# Takes a GPU's index. A build without CUDA lacks it, and never needs it.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_flash_enabled = _C._get_flash_sdp_enabled  # among SDPA's back ends
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def is_intercepted() -> bool:
    """Whether torch.compile, a tracer, a dispatch mode, a function transform or forward-mode AD is watching."""
    if _is_dynamo_compiling() or _dispatch_modes() or _is_transforming() or _is_tracing():
        return True
    # A tracer that runs before the dispatcher has a function mode. But so has a mere default device.
    return forward_ad._current_level >= 0 or (_has_function_mode() and _is_included(_C.DispatchKey.PreDispatch))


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
    """`function.apply` for use outside torch.func. The public one first goes through all arguments in Python."""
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


# Takes a subclass of Tensor, a shape, a dtype and a device. Each operator goes to the class's `__torch_dispatch__`.
tensor_without_memory: Any = torch.Tensor._make_wrapper_subclass
# Takes a type, a function, and nested containers.
map_tensors: Any = tree_map_only


def may_change_or_view(operator: Any) -> bool:
    return operator._schema.is_mutable or operator.is_view


def key_set(dispatch_key: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, dispatch_key))


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def forget_dispatch(operator: Any) -> None:
    """Tracers keep, for each dispatch key, which of an operator's kernels runs. They miss a change of its kernels."""
    operator._dispatch_cache.clear()


def has_values(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, (FakeTensor, FunctionalTensor))
