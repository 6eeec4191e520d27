"""Launches csrc/cutlass_kernels/sampling/kernels.cuh."""

import ctypes
import functools

import torch

from .._jit.launch import Launch, resident_clusters
from .._jit.program import Program, make_program
from .common import CPP_TYPES, cache_per_thread

KERNELS = ("filter_rows", "verify_chain")
_THREADS, _CLUSTER_SIZES = 1024, (8, 4, 2)
_STEP_TOKENS = 8 * _THREADS  # that a block loads at once


class ProbabilityRows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("position_stride", ctypes.c_int64))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "ProbabilityRows":
        return cls(tensor.data_ptr(), *tensor.stride()[:-1])


class Setting(ctypes.Structure):
    """One for each row, or else `value`."""

    _fields_ = (("data", ctypes.c_void_p), ("value", ctypes.c_double))

    @classmethod
    def of(cls, setting: torch.Tensor | float) -> "Setting":
        return cls(setting.data_ptr()) if isinstance(setting, torch.Tensor) else cls(None, setting)


class SamplingParams(ctypes.Structure):
    _fields_ = (
        *((name, ProbabilityRows) for name in ("probs", "draft_probs")),
        *((name, Setting) for name in ("top_k", "top_p")),
        *((name, ctypes.c_void_p) for name in ("uniforms", "draft_tokens", "out")),
        *((name, ctypes.c_int32) for name in ("vocabulary", "drafted", "top_k_is_wide")),
    )


@functools.cache
def sampling_program(function: str, dtype: torch.dtype) -> Program:
    title = f"{'speculative ' * (function == 'verify_chain')}sampling from {dtype}"
    header, options = "csrc/cutlass_kernels/sampling/kernels.cuh", {"element": CPP_TYPES[dtype]}
    return make_program(title, header, function, SamplingParams, options, threads=_THREADS)


def _choose_blocks(program: Program, device: int, batch: int, vocabulary: int) -> int:
    """For each row: as many as have work, if all rows still run at once."""
    useful = (blocks for blocks in _CLUSTER_SIZES if vocabulary > blocks // 2 * _STEP_TOKENS)
    return next((blocks for blocks in useful if batch <= resident_clusters(program, device, blocks)), 1)


@cache_per_thread
def _plan(function: str, dtype: torch.dtype, device: int, batch: int, vocabulary: int) -> Launch:
    program = sampling_program(function, dtype)
    blocks = _choose_blocks(program, device, batch, vocabulary)
    launch = Launch(program, device, batch * blocks, blocks)
    launch.params.vocabulary = vocabulary
    return launch


def _with_contiguous_rows(probs: torch.Tensor) -> torch.Tensor:
    return probs if probs.stride(-1) == 1 else probs.contiguous()


def run_filter(
    probs: torch.Tensor, top_k: torch.Tensor | int, top_p: torch.Tensor | float, uniforms: torch.Tensor | None
) -> torch.Tensor:
    """Draws by the float64 `uniforms`, or renormalises if there are none. Settings are contiguous."""
    probs, launch = _with_contiguous_rows(probs), _plan("filter_rows", probs.dtype, probs.get_device(), *probs.shape)
    out = probs.new_empty(probs.shape) if uniforms is None else probs.new_empty(len(probs), dtype=torch.int32)
    params = launch.params
    params.probs, params.top_k, params.top_p = ProbabilityRows.of(probs), Setting.of(top_k), Setting.of(top_p)
    params.top_k_is_wide = isinstance(top_k, torch.Tensor) and top_k.itemsize == 8
    params.uniforms, params.out = None if uniforms is None else uniforms.data_ptr(), out.data_ptr()
    launch()
    return out


def run_chain(draft: torch.Tensor, tokens: torch.Tensor, target: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    draft, target, tokens = _with_contiguous_rows(draft), _with_contiguous_rows(target), tokens.long().contiguous()
    launch = _plan("verify_chain", target.dtype, target.get_device(), len(target), target.shape[2])
    params, out = launch.params, target.new_empty(target.shape[:2], dtype=torch.int32)
    params.probs, params.draft_probs = ProbabilityRows.of(target), ProbabilityRows.of(draft)
    params.uniforms, params.draft_tokens, params.out = uniforms.data_ptr(), tokens.data_ptr(), out.data_ptr()
    params.drafted = draft.shape[1]
    launch()
    return out
