"""cuDNN's FP8 attention, which PyTorch does not expose, through its front-end package."""

import functools
from typing import Any

import torch

from .shapes import FP8, Inputs
from .timing import Call

_WEIGHT_SCALE = 256.0  # spreads the softmax weights over e4m3's range


@functools.cache
def _handle() -> Any:
    import cudnn

    return cudnn.create_handle()


def output_scale(v: torch.Tensor) -> float:
    """cuDNN's output is FP8, so it is scaled up as far as V's largest value allows."""
    return float(torch.exp2(torch.log2(448 / v.float().abs().max()).floor()))


def prepare(inputs: Inputs, causal: bool, scale: float, scale_out: float) -> Call:
    import cudnn

    kinds = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=kinds.FP8_E4M3, intermediate_data_type=kinds.FLOAT, compute_data_type=kinds.FLOAT, handle=_handle()
    )
    bound: dict[Any, torch.Tensor] = {}

    def kind(tensor: torch.Tensor) -> Any:
        return kinds.FP8_E4M3 if tensor.dtype == FP8 else kinds.FLOAT

    def bind(tensor: torch.Tensor) -> Any:
        node = graph.tensor(dim=list(tensor.shape), stride=list(tensor.stride()), data_type=kind(tensor))
        bound[node] = tensor
        return node

    def scalar(value: float) -> torch.Tensor:
        return torch.full((1, 1, 1, 1), value, device="cuda")

    q, k, v = (bind(tensor.transpose(1, 2)) for tensor in inputs)
    scales = {"descale_q": 1.0, "descale_k": 1.0, "descale_v": 1.0, "scale_o": scale_out}
    scales |= {"scale_s": _WEIGHT_SCALE, "descale_s": 1 / _WEIGHT_SCALE}
    o, _, amax_s, amax_o = graph.sdpa_fp8(
        q=q,
        k=k,
        v=v,
        **{name: bind(scalar(value)) for name, value in scales.items()},
        attn_scale=scale,
        use_causal_mask=causal,
        generate_stats=False,
    )
    out = torch.empty_like(inputs[0])
    for node, tensor in ((o, out.transpose(1, 2)), (amax_s, scalar(0.0)), (amax_o, scalar(0.0))):
        node.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.stride())).set_data_type(kind(tensor))
        bound[node] = tensor
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans()
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")

    def call() -> torch.Tensor:
        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(bound, workspace, handle=_handle())
        return out

    return call
