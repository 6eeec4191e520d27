"""What the forward and decode kernels are passed. The tile planner before them and the merge after get the same."""

import ctypes
import functools
from typing import Any

from ..._base.rows import Packing, Rows
from ..._base.spec import Spec, address_of
from ..._hooks.bound import hook_fields
from ..._hooks.cpp import Hook
from ..._jit.tensor_map import TensorMap
from ..inputs import Inputs
from ..policies import bias, scores, sequences, visibility, weights
from ..problem import Problem
from .schedule import Schedule

Fields = tuple[tuple[str, Any], ...]
SCALE_FIELDS = ("score_scale", "out_scale")
VARIABLES = (*SCALE_FIELDS, "q_lengths.tokens", "q_lengths.sequences", "k_lengths.sequences")  # of both kernels' stages
_RECORD_BYTES, _WEIGHT_BYTES = 48, 8


class WorkspaceLayout(ctypes.Structure):
    """Of hopper/split/parts.cuh. A slot holds one part of a split tile: `rows` rows of `quads` times four floats."""

    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int32) for name in ("slots", "rows", "quads")))

    @property
    def bytes(self) -> int:
        return int(self.slots * (_RECORD_BYTES + self.rows * (_WEIGHT_BYTES + 16 * self.quads)))


_FIELDS = (
    *((name, TensorMap) for name in ("q", "k", "v", "out")),
    *((name, Rows) for name in ("q_rows", "k_rows", "v_rows", "out_rows")),  # where TMA does not serve
    *((name, ctypes.c_void_p) for name in ("lse", "queue", "folded")),
    ("workspace", WorkspaceLayout),
    ("schedule", Schedule),
    ("packing", Packing),
    *((name, ctypes.c_uint32) for name in ("heads", "streams", "streams_per_kv_head", "most_parts")),
    ("team_bits", ctypes.c_uint32),  # of the decode kernel's teams
    *((name, ctypes.c_int32) for name in ("q_units", "k_units", "v_units", "out_units")),  # of 16 bytes in a row
    *((name, ctypes.c_int32) for name in ("decode_queries", "cluster_size", "in_boxes", "box_keys")),
    *((name, ctypes.c_int32) for name in ("section_keys", "v_alignment", "reads_keys_once")),
    ("least_share", ctypes.c_float),  # of the GPU, that decoding keeps beside a prefill
    ("team_size", ctypes.c_uint32),  # of the panels' teams, or 0 if their work is not cut into stretches
)


@functools.lru_cache(maxsize=256)
def _structure(name: str, fields: Fields) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def with_policies(name: str, fields: Fields, *hooks: Hook, last: Fields = ()) -> Any:
    """A kernel's own parameters, and then those of the policies."""
    shared = (*sequences.FIELDS, *visibility.FIELDS, *scores.FIELDS, *weights.FIELDS, *bias.FIELDS)
    return _structure(name, (*fields, *shared, *hook_fields(*hooks), *last))


def forward_params(*hooks: Hook, shares_v: bool = False) -> Any:
    return with_policies("ForwardParams", _FIELDS, *hooks, last=(("q_tail_rows", Rows),) * shares_v)


def fill_q_tail(params: Any, inputs: Inputs, first_channel: int) -> None:
    """Where V lies in K, Q's channels past V's have rows of their own. `fill_shared` must come first."""
    if (tail := inputs.q_tail) is None:
        params.q_tail_rows = Rows.of(inputs.q._replace(address=inputs.q.address + first_channel * inputs.q.itemsize))
    else:
        params.q_tail_rows = Rows.of(tail)
        params.q_units += tail.shape[3] * tail.itemsize // 16


def fill_shared(params: Any, problem: Problem, out: Spec, lse: Spec | None, packing: int) -> None:
    """What the forward and the decode kernel both read."""
    inputs = problem.inputs
    problem.fill(params)
    params.q_rows, params.out_rows, params.lse = Rows.of(inputs.q), Rows.of(out), address_of(lse)
    params.heads, params.packing = inputs.heads, Packing.of(packing)
    params.streams, params.streams_per_kv_head = inputs.heads // packing, inputs.group // packing
    params.q_units, params.k_units, params.v_units, params.out_units = (
        spec.shape[3] * spec.itemsize // 16 for spec in (*inputs[:3], out)
    )
