"""Races the entries of the tile table against their neighbours, to find those that should replace them."""

import argparse
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import fa3
from fa3._attention.call import Call
from fa3._attention.kernels.features import Features
from fa3._attention.kernels.forward import ForwardChoice, plan_forward
from fa3._attention.kernels.forward_variant import ForwardVariant, choose_variant
from fa3._attention.kernels.tiles import HEAD_DIMS, SHARED_LIMIT, Tiling, has_short_rows
from fa3._attention.problem import check_call
from fa3._base.plan import PlanBuilder
from fa3._base.spec import Operand, Spec
from fa3._jit import cache, compiler

from .contenders import Contender, Entry, contenders
from .launching import planned
from .measure import has_hopper, measure, show_progress
from .report import table
from .shapes import DTYPES, FP8, Inputs, usual_shape
from .timing import BURSTS

# By mode: the inputs' dtype, fast_softmax, and the contender whose tolerance applies.
_MODES = {"bf16": ("bf16", False, "fa3"), "fp8": ("fp8", False, "fa3"), "fp8-fast": ("fp8", True, "fa3-fast")}


def neighbours(tiling: Tiling) -> Iterator[Tiling]:
    """The tiling itself, then those one step from it. Parking keeps its distance in keys: that is set by accuracy."""
    change, keys = functools.partial(dataclasses.replace, tiling), tiling.block_keys
    yield tiling
    for other in (keys - 64, keys + 64):
        yield change(
            block_keys=other,
            narrow_keys=min(tiling.narrow_keys, other),
            park_blocks=tiling.park_blocks * keys // max(other, 1),
        )
    yield from (change(narrow_keys=other) for other in (32, 64, 128, keys) if other <= keys)
    yield from (change(q_register_steps=tiling.q_register_steps + step) for step in (-2, 2))
    yield from (change(deferred_keys=tiling.deferred_keys + step) for step in (-32, 32))
    yield from (change(early_keys=tiling.early_keys + step) for step in (-32, 32))
    yield from (change(stages=tiling.stages + step) for step in (-1, 1))
    if tiling.mma_sum:
        yield from (change(emulated_eighths=min(tiling.emulated_eighths + step, 8)) for step in (-1, 1))


def builds_cleanly(variant: ForwardVariant) -> bool:
    if min(dataclasses.astuple(variant.tiling)) < 0 or variant.shared_bytes > SHARED_LIMIT:
        return False
    if variant.tiling.block_keys == 0 or variant.tiling.stages < 2:
        return False
    try:
        compiled = compiler.compile_source(variant.program.source)
    except RuntimeError:  # the kernel's own assertions refuse the combination
        return False
    cache.write(variant.program, compiled.cubin)
    return not compiled.slowdowns()


def _entry(variant: ForwardVariant, inputs: Inputs, causal: bool, scale: float) -> Entry:
    q, k, v = inputs
    v_size = (v.shape[1], v.shape[3]) if v.dtype == FP8 else None

    def planner(builder: PlanBuilder, q: Operand, k: Operand, v: Operand) -> Spec:
        out = builder.new(q.shape, variant.out_dtype)
        plan_forward(
            check_call(Call(q, k, v, causal, scale, v_size=v_size)), ForwardChoice(variant), out, None, builder
        )
        return out

    return Entry(planned(planner, q, k, fa3.transpose_v(v)._data if v_size else v))


def _label(tiling: Tiling, current: Tiling) -> str:
    changed = [f"{name}={value}" for name, value in vars(tiling).items() if value != getattr(current, name)]
    return ", ".join(changed) or "the table's entry"


def tune(mode: str, head_dim: int, causal: bool, lengths: list[int]) -> str:
    dtype, fast, like = _MODES[mode]
    current = choose_variant(
        DTYPES[dtype], head_dim, head_dim, Features(causal=causal), False, fast, has_short_rows(lengths[0], causal)
    )
    base = current.tiling
    others = [
        dataclasses.replace(current, tiling=tiling) for tiling in dict.fromkeys(neighbours(base)) if tiling != base
    ]
    with ThreadPoolExecutor() as pool:
        variants = [current, *itertools.compress(others, pool.map(builds_cleanly, others))]
    tilings = [variant.tiling for variant in variants]

    tolerance = contenders(DTYPES[dtype])[like].tolerance
    field = {
        f"fa3 {index}": Contender(functools.partial(_entry, each), tolerance) for index, each in enumerate(variants)
    }
    gains: dict[Tiling, list[float]] = {tiling: [] for tiling in tilings}
    for count, length in enumerate(lengths, 1):
        shape = usual_shape(length, head_dim, causal)
        show_progress(count, len(lengths), f"{mode} {shape}")
        found = list(measure(dtype, shape, field, BURSTS).measurements.values())
        for tiling, result in zip(tilings, found, strict=True):
            gains[tiling].append(found[0].milliseconds / result.milliseconds if result.correct else float("nan"))

    means = {tiling: statistics.geometric_mean(ratios) for tiling, ratios in gains.items()}
    ranked = sorted((tiling for tiling in tilings if means[tiling] > 0), key=lambda tiling: -means[tiling])
    header = [f"{mode}, head dim {head_dim}{', causal' * causal}", *map(str, lengths), "mean"]
    lines = [[_label(tiling, base), *(f"{gain:.3f}" for gain in (*gains[tiling], means[tiling]))] for tiling in ranked]
    wrong = "".join(f"\nWrong output: {_label(tiling, base)}" for tiling in tilings if tiling not in ranked)
    return f"{table(header, lines)}{wrong}\nFastest: {ranked[0] if ranked else None}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("--mode", nargs="+", choices=_MODES, default=list(_MODES))
    parser.add_argument("--head-dim", nargs="+", type=int, choices=range(32, 257, 32), default=HEAD_DIMS)
    parser.add_argument("--length", nargs="+", type=int, default=[512, 1024, 4224, 8448])
    parser.add_argument("--mask", nargs="+", choices=("none", "causal"), default=["none", "causal"])
    options = parser.parse_args()
    if not has_hopper():
        parser.error("tuning needs a Hopper GPU")
    for mode, head_dim, mask in itertools.product(options.mode, options.head_dim, options.mask):
        causal = mask == "causal"
        # Short rows may have an entry of their own.
        for _, lengths in itertools.groupby(sorted(options.length), functools.partial(has_short_rows, causal=causal)):
            print(tune(mode, head_dim, causal, list(lengths)), flush=True)


if __name__ == "__main__":
    main()
