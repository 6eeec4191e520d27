"""Times decode and prefill over a paged cache, beside SDPA and upstream on a contiguous one."""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import fa3

from .check import Reference
from .contenders import upstream_interface
from .measure import has_hopper, reason_for, show_progress
from .read_bandwidth import READ_BYTES, plain_reads
from .report import table
from .serving_cases import DECODE, DIM, HEADS, KV_HEADS, PREFILL, Case, Data
from .shapes import FP8
from .timing import Burst, race

OnCopy = Callable[[int], torch.Tensor]
_COLUMNS = ("paged", "invariant", "dense", "sdpa", "upstream")


def _dense_kv(data: Data, copy: int) -> tuple[torch.Tensor, torch.Tensor]:
    k, v = data.contiguous[copy].unflatten(1, (len(data.q), -1))
    return k, v


def _paged(data: Data, invariant: bool, copy: int) -> torch.Tensor:
    cache = (data.caches[0], data.caches[1], data.tables[copy], data.lengths)
    return fa3.forward_paged(data.q, *cache, causal=True, batch_invariant=invariant)


def _sdpa(data: Data, backend: SDPBackend, folded: bool, copy: int) -> torch.Tensor:
    """`folded` passes a KV head's group as its queries, which only one token allows."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (data.q, *_dense_kv(data, copy)))
    attend = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(backend):
        if folded:
            return attend(q.view(len(q), KV_HEADS, -1, DIM), k, v).reshape(data.q.shape)
        mask = causal_lower_right(q.shape[2], k.shape[2]) if q.shape[2] > 1 else None
        return attend(q, k, v, mask, enable_gqa=True).transpose(1, 2)


def _upstream(case: Case, data: Data) -> dict[str, OnCopy]:
    """It needs FP8 queries for an FP8 cache."""
    upstream, q = upstream_interface(), data.q.to(case.storage)
    offsets = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * case.queries

    def dense(copy: int) -> torch.Tensor:
        return upstream.flash_attn_func(q, *_dense_kv(data, copy), causal=True, num_splits=0)

    def ragged(copy: int) -> torch.Tensor:
        lengths = (offsets, data.offsets, case.queries, max(case.keys))
        out = upstream.flash_attn_varlen_func(
            q.flatten(0, 1), *data.contiguous[copy], *lengths, causal=True, num_splits=0
        )
        return out.view(q.shape)

    return {"upstream ragged": ragged} | ({"upstream dense": dense} if case.even else {})


def contenders(case: Case, data: Data) -> dict[str, OnCopy]:
    """A name's first word is its column. The fastest in a column counts."""
    field: dict[str, OnCopy] = {
        "paged": functools.partial(_paged, data, False),
        "invariant": functools.partial(_paged, data, True),
    }
    if case.even and case.dtype == case.storage:
        field["dense"] = lambda copy: fa3.forward(data.q, *_dense_kv(data, copy), causal=True)
    if case.even and case.storage != FP8:
        backends = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        for backend, folded in itertools.product(backends, {False, case.queries == 1}):
            field[f"sdpa {backend.name}{' folded' * folded}"] = functools.partial(_sdpa, data, backend, folded)
    try:
        return field | _upstream(case, data)
    except ModuleNotFoundError as error:
        print(f"upstream is missing: {error}", file=sys.stderr)
        return field


def error_of(output: torch.Tensor, case: Case, data: Data) -> float:
    """Against float64, on the first, the last and the longest request."""
    errors = []
    for request in {0, len(case.keys) - 1, case.keys.index(max(case.keys))}:
        k, v = data.contiguous[0, :, None, data.offsets[request] : data.offsets[request + 1]]
        errors.append(Reference((data.q[request, None], k, v), causal=True).error(output[request, None]))
    return max(errors) if output.isfinite().all() else math.inf


def measure(case: Case, reads: dict[str, Burst]) -> tuple[dict[str, float], set[str]]:
    """Milliseconds by column, and the columns whose output was wrong."""
    data, bursts = Data(case), dict(reads)
    for name, call in contenders(case, data).items():
        copies = itertools.cycle(range(data.copies))
        try:
            bursts[name] = Burst(functools.partial(lambda call, copies: call(next(copies)), call, copies), data.copies)
        except RuntimeError as error:
            if not name.startswith(("sdpa", "upstream")):
                raise
            print(f"{name} is missing: {reason_for(error)}", file=sys.stderr)
    timed = race(bursts)
    fastest = {name.split()[0]: name for name in sorted(timed, key=lambda name: -timed[name])}
    wrong = {
        column
        for column, name in fastest.items()
        if name not in reads
        and error_of(bursts[name].output, case, data) > (0.15 if (column, case.storage) == ("upstream", FP8) else 0.005)
    }
    return {column: timed[name] for column, name in fastest.items()}, wrong


def _line(case: Case, times: dict[str, float], wrong: set[str]) -> list[str]:
    if case in DECODE:
        rate = case.kv_bytes / times["paged"]
        figures = [f"{rate / 1e9:.2f}", f"{math.floor(1000 * rate / (READ_BYTES / times['read'])) / 10}%"]
    else:
        figures = [f"{case.flops / times['paged'] / 1e9:.0f}"]
    cells = [f"{times[name] * 1000:.1f}{' WRONG' * (name in wrong)}" if name in times else "-" for name in _COLUMNS]
    return [case.title, *cells, *figures]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.parse_args()
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    reads, results = {name: Burst(call) for name, call in plain_reads().items()}, {}
    for count, case in enumerate(cases := DECODE + PREFILL, 1):
        show_progress(count, len(cases), case.title)
        results[case] = measure(case, reads if case in DECODE else {})
        torch.cuda.empty_cache()
    read_rate = READ_BYTES / results[DECODE[0]][0]["read"] / 1e9
    print(f"{torch.cuda.get_device_name()}, {HEADS}/{KV_HEADS} heads of {DIM}: microseconds a call")
    print(f"A plain read takes {read_rate:.2f} TB/s\n")
    for group, header in (
        (DECODE, ["Decode", *_COLUMNS, "TB/s", "of a read"]),
        (PREFILL, ["Prefill", *_COLUMNS, "TFLOPs/s"]),
    ):
        print(table(header, [_line(case, *results[case]) for case in group]), end="\n\n")
    return 1 if any(wrong - {"sdpa", "upstream"} for _, wrong in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
