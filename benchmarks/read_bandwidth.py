"""How fast this GPU reads memory when it does nothing else."""

import ctypes

import torch

from fa3._base.plan import PlanBuilder
from fa3._base.spec import Spec
from fa3._jit.kernel import Launch
from fa3._jit.program import make_program

from .launching import planned
from .timing import Call

_THREADS, _UNITS_PER_THREAD = 256, 8
READ_BYTES = 2**30

_READ = """
template <class Config, class Params>
CUTE_DEVICE void plain_read(Params const& params) {
  wait_for_previous_kernel();
  auto const* from = static_cast<uint4 const*>(params.data) + blockIdx.x * Config::kThreads * Config::kUnits;
  uint32_t bits = 0;
  for (int i = 0; i < Config::kUnits; ++i) {
    uint4 const unit = __ldcs(from + i * Config::kThreads + threadIdx.x);
    bits ^= unit.x ^ unit.y ^ unit.z ^ unit.w;
  }
  if (bits == 1) *static_cast<uint32_t*>(params.result) = bits;
}
"""


class ReadParams(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("result", ctypes.c_void_p))


def plain_reads() -> dict[str, Call]:
    """Two ways to read READ_BYTES. The faster counts."""
    data, result = torch.randn(READ_BYTES // 4, device="cuda"), torch.zeros(1, device="cuda")
    header, options = "csrc/cutlass_kernels/common.cuh", {"units": _UNITS_PER_THREAD}
    program = make_program(
        "a plain read", header, "plain_read", ReadParams, options, threads=_THREADS, definitions=[_READ]
    )

    def read(builder: PlanBuilder, data: Spec, result: Spec) -> Spec:
        blocks = READ_BYTES // (16 * _THREADS * _UNITS_PER_THREAD)
        builder.launch(ReadParams(data.address, result.address), Launch(program, blocks))
        return result

    return {"read kernel": planned(read, data, result), "read sum": lambda: data.sum(0, keepdim=True)}
