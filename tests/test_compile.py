"""Kernels compile with no GPU, and without what ptxas only mentions: spills and serialised wgmma."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch

from fa3._attention.kernels.backward_variant import choose_backward_variant
from fa3._attention.kernels.bias_squares import squares_program
from fa3._attention.kernels.decode import Spread, choose_decode_variant
from fa3._attention.kernels.features import Features
from fa3._attention.kernels.forward_variant import choose_variant
from fa3._attention.kernels.learned import LearnedVariant
from fa3._attention.kernels.panels import PanelVariant
from fa3._attention.kernels.panels_backward import PanelPass, panel_backward_program, panel_tiling
from fa3._attention.kernels.quantize import quantize_programs
from fa3._attention.kernels.seen_keys import seen_keys_program
from fa3._attention.kernels.short import choose_short_variant
from fa3._attention.kernels.split import MergeSize, combine_program
from fa3._attention.kernels.tile_queue import queue_program
from fa3._attention.kernels.tiles import HEAD_DIMS
from fa3._attention.kernels.unpage import unpage_program
from fa3._hooks.cpp import write_hook
from fa3._hooks.numbers import with_parameters
from fa3._jit.compiler import compile_source
from fa3._jit.program import make_program
from fa3._jit.toolchain import nvrtc_version
from fa3._operations.append_kernel import append_program
from fa3._operations.merge import merge_program
from fa3._operations.pack_mask import pack_mask_program
from fa3._operations.rotary import rotary_program
from fa3._operations.segment_gemm_kernel import segment_gemm_program
from fa3._operations.transpose import transpose_program
from fa3.sampling._kernels import draw_program, sampling_program
from support import BF16, E5M2, FP8, FP16, hook_steps

pytestmark = pytest.mark.slow

# (dtype, causal, fp8, fast_softmax)
MODES = [
    (BF16, False, False, False),
    (FP16, True, False, False),
    (FP8, True, False, False),
    (FP8, False, False, True),
    (BF16, True, True, False),
]
ALIBI = write_hook(hook_steps(lambda score, _, head, q, k: score + torch.ones(4)[head] * (k - q)))

EVERY_OTHER_KEY = write_hook(hook_steps(lambda score, b, h, q, k: k % 2 == 0), "UserMaskMod", "mask_")


def with_numbers(*numbers):
    """Once both have changed, they are parameters."""
    return with_parameters(hook_steps(lambda score, b, h, q, k: score * numbers[0] - (q + numbers[1] > k).float()))[0]


CHANGING = write_hook([with_numbers(0.5, 1), with_numbers(0.25, 2)][1])
RAGGED = Features(causal=True, ragged=True, packed=True)
SPLIT = Features(causal=True, packed=True, split=True)
PAGED = replace(SPLIT, paged=True)
# (Q's dtype, the cache's, head dim, V's head dim, features, spread, warps of a crew)
DECODE_MODES = [
    (BF16, BF16, 128, 128, Features(paged=True)),
    (BF16, FP8, 128, 128, Features(paged=True, ragged=True, masked=True)),
    (FP8, E5M2, 64, 64, Features(paged=True, softcap=True)),
    (FP16, FP16, 192, 128, Features()),
    (BF16, BF16, 128, 128, Features(paged=True), Spread.FIXED_PARTS),
    (BF16, FP8, 128, 128, Features(paged=True), Spread.MANY_TILES),
    (BF16, FP8, 128, 128, Features(paged=True), Spread.MANY_TILES, 2),
    (BF16, BF16, 128, 128, Features(paged=True), Spread.FEW_TILES, 2),
]
# (dtype, head dim, V's head dim, features, fp8)
FEATURE_MODES = [
    (BF16, 128, 128, RAGGED),
    (FP8, 128, 128, RAGGED),
    (BF16, 72, 72, RAGGED, True),
    (BF16, 64, 64, Features(windowed=True, packed=True, sinks=True)),
    (BF16, 256, 256, Features(windowed=True, softcap=True)),
    (BF16, 128, 128, Features(masked=True)),
    (FP8, 256, 256, Features(causal=True, masked=True)),
    (FP16, 128, 128, Features(causal=True, score_mod=ALIBI)),
    (BF16, 64, 64, Features(score_mod=CHANGING)),
    (BF16, 128, 128, PAGED),
    (BF16, 128, 128, SPLIT, True),
    (BF16, 64, 64, Features(dropout=True)),
    (BF16, 128, 128, Features(causal=True, dropout=True)),
    (BF16, 128, 128, Features(causal=True, tracks_maxima=True)),
    (BF16, 128, 128, Features(masked=True, mask_mod=EVERY_OTHER_KEY)),
    (BF16, 64, 64, Features(bias=BF16, bias_in_squares=True)),
    (BF16, 128, 128, Features(bias=torch.float32)),
    (BF16, 32, 32),
    (BF16, 96, 96),
    (BF16, 192, 128),
    (FP8, 192, 128),
    (BF16, 192, 192),
]


def short(dim, backward=False, **features):
    return choose_short_variant(BF16, dim, dim, Features(**features), backward, None).program


PROGRAMS = [
    *dict.fromkeys(
        choose_variant(dtype, dim, dim, Features(causal=causal), *flags, short_rows).program
        for dim in HEAD_DIMS
        for dtype, causal, *flags in MODES
        for short_rows in (False, True)
        if not (flags[0] and dim == 256)
    ),
    *(choose_variant(*mode).program for mode in FEATURE_MODES),
    *(
        program
        for dim in HEAD_DIMS
        for dtype in (BF16, FP16)
        for program in quantize_programs(dtype, dim, dim, 128)[::2]
    ),
    *quantize_programs(BF16, 128, 128, 128, ragged=True)[::2],
    *quantize_programs(FP16, 128, 0, 128),
    quantize_programs(BF16, 64, 64, 192)[1],
    *(
        choose_variant(dtype, dim, dim, Features(causal=causal), int8=True).program
        for dtype, dim, causal in ((BF16, 64, False), (BF16, 128, False), (FP16, 128, True))
    ),
    seen_keys_program(Features(ragged=True, masked=True, bias=BF16)),
    *(transpose_program(dim) for dim in HEAD_DIMS),
    transpose_program(72, ragged=True),
    *(queue_program(ragged=True, paged=True, invariant=invariant) for invariant in (False, True)),
    *(combine_program(BF16, size, False) for size in MergeSize),
    combine_program(BF16, MergeSize.LARGE, True),
    *(choose_decode_variant(*mode).program for mode in DECODE_MODES),
    choose_variant(BF16, 128, 128, replace(PAGED, gathered=True)).program,
    choose_variant(FP8, 128, 128, Features(transposes_v=True)).program,
    choose_variant(FP8, 128, 128, replace(PAGED, transposes_v=True)).program,
    choose_variant(BF16, 128, 128, replace(PAGED, invariant=True)).program,
    choose_variant(BF16, 128, 128, replace(PAGED, unpaged=True)).program,
    short(32),
    short(80, ragged=True, masked=True),
    *(short(dim, backward=True) for dim in (32, 64, 128)),
    unpage_program(FP8, BF16),
    merge_program(BF16),
    squares_program(torch.float32, True),
    LearnedVariant(BF16, 128, 128, Features(bias=BF16)).program,
    choose_decode_variant(BF16, FP8, 576, 512, Features(paged=True), shares_v=True).program,
    choose_decode_variant(BF16, FP8, 576, 512, Features(paged=True), crew_warps=2, shares_v=True).program,
    PanelVariant(BF16, BF16, BF16, 512, 512, Features(packed=True)).program,
    PanelVariant(BF16, BF16, BF16, 576, 512, PAGED, shares_v=True).program,
    PanelVariant(BF16, FP8, BF16, 576, 512, Features(packed=True, split=True, gathered=True), True, True, True).program,
    *(panel_backward_program(BF16, panel_tiling(512, 512), Features(), None, each) for each in PanelPass),
    append_program(BF16, torch.uint8, False),
    append_program(BF16, FP8, True),
    append_program(FP16, FP16, False),
    pack_mask_program(),
    rotary_program(FP8, torch.float32),
    sampling_program("filter_rows", torch.float32),
    draw_program(torch.float32, False, 8),
    draw_program(BF16, True, 12),
    sampling_program("verify_chain", BF16),
    segment_gemm_program(BF16, True, 256),
    segment_gemm_program(FP16, False, 64),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.title)
def test_compiles_cleanly(program):
    compiled = compile_source(program.source)
    assert compiled.cubin.startswith(b"\x7fELF") and " 0 bytes spill stores" in compiled.log
    assert compiled.slowdowns() == []


def backward(dim, deterministic=False, value_dim=None, **features):
    return choose_backward_variant(BF16, dim, value_dim or dim, Features(**features), None, deterministic)


# Kernels that do spill, and the bytes of spill stores that each may have. In the backward pass it is the loading warp.
SPILLING = [
    (backward(64, True, ragged=True).program, 16),
    (backward(96).program, 24),
    (backward(112).program, 24),
    (backward(128).program, 24),
    (backward(128, dropout=True).program, 24),
    (backward(128, True, softcap=True).program, 24),
    (backward(128, True, masked=True).program, 24),
    (backward(192, value_dim=128).program, 8),
    (backward(192, value_dim=128, softcap=True).program, 8),
    (backward(192, ragged=True).program, 8),
    (backward(256).program, 8),
    (choose_variant(FP8, 256, 256, replace(RAGGED, masked=True)).program, 144),
    (choose_variant(FP8, 256, 256, Features(causal=True, transposes_v=True)).program, 136),
    (choose_variant(BF16, 128, 128, PAGED, storage=FP8).program, 24),
    (choose_variant(BF16, 256, 256, PAGED, storage=FP8).program, 24),
    (backward(64, bias=BF16, bias_in_squares=True).program, 88),
    (LearnedVariant(BF16, 64, 64, Features(bias=BF16), 128).program, 16),
    (short(64), 8),
    (short(128), 16),
    (choose_decode_variant(BF16, BF16, 256, 256, Features(paged=True)).program, 48),
    *((quantize_programs(BF16, dim, dim, 128)[1], 8) for dim in (128, 256)),
    (choose_variant(BF16, 256, 256, Features(causal=True), True).program, 112),  # while it parks the output
    (choose_variant(BF16, 256, 256, int8=True).program, 8),
]
# NVRTC 13.5 misses the budgets of these, with so many bytes. Any more is a failure there too.
MISSES_OF_NVRTC_13_5 = {short(64).title: 12, short(128).title: 60}


@pytest.mark.parametrize(("program", "budget"), SPILLING, ids=[program.title for program, _ in SPILLING])
def test_spills_stay_within_their_budget(program, budget):
    compiled = compile_source(program.source)
    assert all("spill" in line for line in compiled.slowdowns())
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", compiled.log)))
    if nvrtc_version() >= (13, 5) and budget < spilled <= MISSES_OF_NVRTC_13_5.get(program.title, 0):
        pytest.xfail(f"this NVRTC spills {spilled} bytes, and the budget is {budget}")
    assert spilled <= budget


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_the_passes_around_the_backward_kernel_compile_cleanly(dim):
    variant = backward(dim, ragged=dim == 64, masked=dim == 256)
    assert all(compile_source(program.source).slowdowns() == [] for program in (*variant.passes, variant.row_terms))


def test_local_memory_is_noticed():
    source = """extern "C" __global__ void k(int* p) {
      int a[200];
      for (int i = 0; i < 200; ++i) a[p[i]] = i;
      p[0] = a[p[1]];
    }"""
    assert compile_source(source).slowdowns()


def test_a_parameter_layout_that_cpp_would_not_share_is_refused():
    class Packed(ctypes.Structure):
        _pack_ = 1
        _fields_ = (("small", ctypes.c_int32), ("large", ctypes.c_int64))

    definitions = ["template <class Config, class Params> void nothing(Params const&) {}"]
    header = "csrc/cutlass_kernels/common.cuh"
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compile_source(make_program("", header, "nothing", Packed, {}, threads=32, definitions=definitions).source)
