"""Launches csrc/cutlass_kernels/segment_gemm/kernel.cuh."""

import ctypes
import functools

import torch

from .._jit import tensor_map
from .._jit.launch import Launch, multiprocessors, on_device, resident_clusters
from .._jit.program import Program, make_program
from .._jit.wgmma import define_wgmma
from .call import Sizes
from .common import CPP_TYPES, DTYPE_NAMES, addressable, cache_per_thread, ceil_div, is_addressable, round_up
from .rows import TILE_ROWS, WARP_ROWS

TILE_COLUMNS = (256, 128, 64)
_DEPTH, _PANEL_COLUMNS = 64, 64
_RING_BYTES, _OTHER_SHARED_BYTES = 192 * 1024, 33 * 1024


class Integers(ctypes.Structure):
    """Of 32 bits, or of 64."""

    _fields_ = (("data", ctypes.c_void_p), ("wide", ctypes.c_int32))

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> "Integers":
        return cls() if tensor is None else cls(tensor.data_ptr(), tensor.itemsize == 8)


class GemmParams(ctypes.Structure):
    _fields_ = (
        *((name, tensor_map.TensorMap) for name in ("x", "weights", "out")),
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


@cache_per_thread
def _plan(dtype: torch.dtype, device: int, row_major: bool, segments: int, width: int, *sizes: Sizes) -> Launch:
    """`sizes` are the shape and the strides of x, and then of the weights with their contiguous axis last."""
    (rows, channels), x_strides, (count, *matrix), strides = sizes
    columns, cluster_size = _choose_tiles(rows, segments, width, multiprocessors(device))
    program = segment_gemm_program(dtype, row_major, columns)
    row_tiles, column_tiles = most_tiles(rows, segments, width, columns * cluster_size)
    workers = min(resident_clusters(program, device, cluster_size), row_tiles * column_tiles)
    launch = Launch(program, device, workers * cluster_size, cluster_size)
    params = launch.params
    params.rows, params.channels, params.segments, params.weight_count = rows, channels, segments, count
    params.cluster_size, params.most_row_tiles, params.column_tiles = cluster_size, row_tiles, column_tiles
    x = tensor_map.View((1, 1, rows, channels), (0, 0, *x_strides), 2)
    weights = tensor_map.View((count, 1, *matrix), (strides[0], 0, *strides[1:]), 2)
    out = tensor_map.View((1, 1, rows, width), (0, 0, width, 1), 2)
    with on_device(device):
        params.x = tensor_map.encode(x, (1, TILE_ROWS // cluster_size, _DEPTH), 2)
        params.weights = tensor_map.encode(weights, (1, _DEPTH, columns) if row_major else (1, columns, _DEPTH))
        params.out = tensor_map.encode(out, (1, WARP_ROWS, _PANEL_COLUMNS), 2)
    launch.tensor_maps = list(enumerate(map(tensor_map.handle, (params.x, params.weights, params.out))))
    return launch


def run_segment_gemm(
    x: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor, indices: torch.Tensor | None
) -> torch.Tensor:
    """No tensor is empty, and the last two are contiguous. The result's rows are padded to 16 bytes."""
    out = x.new_empty(len(x), round_up(weights.shape[2], 8))
    row_major = is_addressable(weights) or not is_addressable(weights.mT)
    x, weights = addressable(x), addressable(weights if row_major else weights.mT)
    sizes = (x.shape, x.stride(), weights.shape, weights.stride())
    launch = _plan(x.dtype, x.get_device(), row_major, len(offsets) - 1, out.shape[1], *sizes)
    launch.params.offsets, launch.params.indices = Integers.of(offsets), Integers.of(indices)
    launch(x.data_ptr(), weights.data_ptr(), out.data_ptr())
    return out
