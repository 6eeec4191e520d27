"""Plans csrc/cutlass_kernels/segment_gemm/kernel.cuh."""

import ctypes
import functools

import torch

from .._base.dtypes import CPP_TYPES, DTYPE_NAMES
from .._base.plan import PlanBuilder
from .._base.rows import TILE_ROWS, WARP_ROWS
from .._base.sizes import ceil_div
from .._base.spec import Spec
from .._jit.kernel import Launch
from .._jit.program import Program, make_program
from .._jit.tensor_map import TensorMap
from .._jit.wgmma import define_wgmma

TILE_COLUMNS = (256, 128, 64)
_DEPTH, _PANEL_COLUMNS = 64, 64
_RING_BYTES, _OTHER_SHARED_BYTES = 192 * 1024, 33 * 1024


class Integers(ctypes.Structure):
    """Of 32 bits, or of 64."""

    _fields_ = (("data", ctypes.c_void_p), ("wide", ctypes.c_int32))

    @classmethod
    def of(cls, spec: Spec | None) -> "Integers":
        return cls() if spec is None else cls(spec.address, spec.itemsize == 8)


class GemmParams(ctypes.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("x", "weights", "out")),
        *((name, Integers) for name in ("offsets", "indices")),
        *((name, ctypes.c_int32) for name in ("rows", "channels", "segments", "weight_count", "cluster_size")),
        *((name, ctypes.c_uint32) for name in ("most_row_tiles", "column_tiles")),  # the latter are a cluster's
    )


@functools.cache
def segment_gemm_program(dtype: torch.dtype, row_major: bool, columns: int) -> Program:
    stage_bytes = 2 * _DEPTH * (TILE_ROWS + columns)
    stages, element = _RING_BYTES // stage_bytes, CPP_TYPES[dtype]
    return make_program(
        f"the {DTYPE_NAMES[dtype]} segment GEMM for {'row' if row_major else 'column'}-major tiles of {columns}",
        "csrc/cutlass_kernels/segment_gemm/kernel.cuh",
        "segment_gemm",
        GemmParams,
        {"element": element, "row_major": row_major, "rows": TILE_ROWS, "columns": columns, "stages": stages},
        threads=288,
        shared_bytes=stages * stage_bytes + _OTHER_SHARED_BYTES,
        definitions=[define_wgmma(element, columns, row_major)],
    )


def most_tiles(rows: int, segments: int, width: int, columns: int = TILE_COLUMNS[-1]) -> tuple[int, int]:
    """Along the rows and along the columns. Rows outside the offsets make two more segments."""
    return min(rows // TILE_ROWS + segments + 2, rows), ceil_div(width, columns)


def _choose_tiles(rows: int, segments: int, width: int, workers: int) -> tuple[int, int]:
    """The columns of a tile and the size of a cluster. Tiles are as wide as leaves work for most of the GPU."""
    row_tiles = max(ceil_div(rows, TILE_ROWS), min(segments, rows))
    fitting = (
        each for each in TILE_COLUMNS if each < 2 * width and 4 * row_tiles * ceil_div(width, each) >= 3 * workers
    )
    columns = next(fitting, TILE_COLUMNS[-1])
    return columns, 2 if ceil_div(width, columns) % 2 == 0 and rows >= TILE_ROWS * segments else 1


def plan_segment_gemm(x: Spec, weights: Spec, offsets: Spec, indices: Spec | None, builder: PlanBuilder) -> Spec:
    """No tensor is empty."""
    result = builder.new((x.shape[0], weights.shape[2]), x.dtype)
    row_major = weights.is_addressable or not weights.transpose(1, 2).is_addressable
    x, weights = builder.readable(x), builder.readable(weights if row_major else weights.transpose(1, 2))
    out, (rows, channels), segments = builder.writable(result), x.shape, offsets.shape[0] - 1
    columns, cluster_size = _choose_tiles(rows, segments, out.shape[1], builder.gpu.multiprocessors)
    program = segment_gemm_program(x.dtype, row_major, columns)
    row_tiles, column_tiles = most_tiles(rows, segments, out.shape[1], columns * cluster_size)
    workers = min(builder.gpu.resident_clusters(program, cluster_size), row_tiles * column_tiles)

    params = GemmParams(rows=rows, channels=channels, segments=segments, weight_count=weights.shape[0])
    params.cluster_size, params.most_row_tiles, params.column_tiles = cluster_size, row_tiles, column_tiles
    params.offsets = Integers.of(builder.contiguous(offsets))
    params.indices = Integers.of(indices and builder.contiguous(indices))
    builder.launch(
        params,
        Launch(program, workers * cluster_size, cluster_size),
        x=x.with_axes(4).tensor_map((1, TILE_ROWS // cluster_size, _DEPTH), 2),
        weights=weights.with_axes(4)
        .transpose(0, 1)
        .tensor_map((1, _DEPTH, columns) if row_major else (1, columns, _DEPTH)),
        out=out.with_axes(4).tensor_map((1, WARP_ROWS, _PANEL_COLUMNS), 2),
    )
    return result
