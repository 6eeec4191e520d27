"""What an attention kernel is passed when it runs. The planner before it and the merge after it get the same."""

import ctypes
import functools
from typing import Any

import torch

from .._jit.tensor_map import TensorMap
from .pack_mask import MaskBits
from .parts import WorkspaceLayout
from .rows import Lengths, Packing, Pages, PerHead, Rows
from .schedule import Schedule

MAX_CAPTURED_DIMS = 4


class Captured(ctypes.Structure):
    """A tensor that a score_mod reads. Strides count bytes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((f"stride{axis}", ctypes.c_int64) for axis in range(MAX_CAPTURED_DIMS)),
        *((f"size{axis}", ctypes.c_int32) for axis in range(MAX_CAPTURED_DIMS)),
    )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Captured":
        strides = [stride * tensor.itemsize for stride in tensor.stride()] + [0] * (MAX_CAPTURED_DIMS - tensor.ndim)
        return cls(tensor.data_ptr(), *strides, *tensor.shape)


_FIELDS = (
    *((name, TensorMap) for name in ("q", "k", "v", "out")),
    *((name, Rows) for name in ("q_rows", "k_rows", "v_rows", "out_rows")),  # where TMA does not serve
    *((name, ctypes.c_void_p) for name in ("lse", "sinks", "queue")),
    *((name, PerHead) for name in ("q_descale", "k_descale", "v_descale", "v_means")),
    *((name, Lengths) for name in ("q_lengths", "k_lengths")),
    ("mask", MaskBits),
    ("pages", Pages),
    ("workspace", WorkspaceLayout),
    ("schedule", Schedule),
    ("packing", Packing),
    *((name, ctypes.c_float) for name in ("score_scale", "out_scale", "softcap")),
    *((name, ctypes.c_uint32) for name in ("heads", "streams", "streams_per_kv_head", "most_parts", "team_bits")),
    *((name, ctypes.c_int32) for name in ("q_units", "k_units", "v_units", "out_units")),  # of 16 bytes in a row
    *((name, ctypes.c_int32) for name in ("window_left", "window_right", "decode_queries")),
    *((name, ctypes.c_int32) for name in ("cluster_size", "in_boxes", "box_keys", "section_keys", "v_alignment")),
)


def with_captured(name: str, fields: tuple[Any, ...], captured_tensors: int) -> type[ctypes.Structure]:
    captured = tuple((f"captured{index}", Captured) for index in range(captured_tensors))
    return type(name, (ctypes.Structure,), {"_fields_": fields + captured})


forward_params = functools.cache(functools.partial(with_captured, "ForwardParams", _FIELDS))
