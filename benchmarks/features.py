"""Times ragged batches, other head dims, windows, masks and score hooks against upstream and FlexAttention."""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fa3

from .check import relative_error
from .contenders import upstream_interface
from .feature_cases import GROUPS, Case
from .measure import has_hopper, reason_for, show_progress
from .report import table, times
from .timing import Burst, Call, race

_TOLERANCE = 0.005
_SAMPLED_ROWS = 256
# FlexAttention's default tile, and its autotuner's usual choice, each with and without TMA. The fastest counts.
FLEX_OPTIONS = [
    tile | {"USE_TMA": tma}
    for tile in ({}, {"BLOCK_M": 128, "BLOCK_N": 128, "num_stages": 2, "num_warps": 8})
    for tma in (False, True)
]


def _call_of(dense: Any, ragged: Any, case: Case, inputs: list[torch.Tensor], **options: Any) -> Call:
    if not case.lengths:
        return functools.partial(dense, *inputs, **case.options, **options)
    offsets = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device="cuda")
    longest = {"max_seqlen_q": max(case.lengths), "max_seqlen_k": max(case.lengths)}
    return lambda: ragged(*(tensor[0] for tensor in inputs), offsets, offsets, **longest, **case.options)[None]


def _flex_calls(case: Case, inputs: list[torch.Tensor]) -> Iterator[Call]:
    assert case.visible is not None
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in inputs)
    blocks = create_block_mask(case.visible, None, None, case.length, case.length)
    torch.compiler.reset()
    attend: Any = functools.partial(
        torch.compile(flex_attention, dynamic=False, fullgraph=True),
        score_mod=case.options.get("score_mod"),
        block_mask=blocks,
        enable_gqa=case.heads[0] != case.heads[1],
    )
    for options in FLEX_OPTIONS:
        yield functools.partial(lambda options: attend(q, k, v, kernel_options=options).transpose(1, 2), options)


def _peer_calls(peer: str, case: Case, inputs: list[torch.Tensor]) -> list[Call]:
    if peer == "flex":
        return list(_flex_calls(case, inputs))
    if peer == "dense":
        return [lambda: fa3.forward(inputs[0], inputs[1], inputs[2], causal=True)]
    upstream = upstream_interface()
    return [_call_of(upstream.flash_attn_func, upstream.flash_attn_varlen_func, case, inputs)]


def error_of(output: torch.Tensor, case: Case, inputs: list[torch.Tensor]) -> float:
    """Against float64, on a sample of the rows of the last head. Infinite if any element is not finite."""
    if not output.isfinite().all():
        return math.inf
    q, k, v = (tensor[-1, :, -1].double() for tensor in inputs)
    rows = torch.linspace(0, case.length - 1, _SAMPLED_ROWS, device=q.device).long()
    scores = q[rows] @ k.T / math.sqrt(q.shape[1])
    if cap := case.options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if score_mod := case.options.get("score_mod"):
        keys = torch.arange(case.length, device=q.device)
        scores = score_mod(scores, case.batch - 1, case.heads[0] - 1, rows[:, None], keys)
    return relative_error(output[-1, rows, -1], scores.masked_fill(~case.mask(rows), -math.inf).softmax(-1) @ v)


def measure(case: Case) -> tuple[list[list[str]], bool]:
    """A line for each peer, and whether fa3's output was right."""
    inputs, mask = case.random_inputs(), case.mask(torch.arange(case.length, device="cuda"))
    options = {"mask": fa3.pack_mask(mask)} if case.as_mask else {}
    bursts = {"fa3": Burst(_call_of(fa3.forward, fa3.forward_varlen, case, inputs, **options))}
    for peer in case.peers:
        try:
            bursts |= {f"{peer} {index}": Burst(call) for index, call in enumerate(_peer_calls(peer, case, inputs))}
        except Exception as error:  # a peer is missing, or refuses the case
            print(f"{peer} is missing: {reason_for(error)}", file=sys.stderr)
    milliseconds, scores = race(bursts), int(mask.sum())

    def rate(name: str) -> float:
        visible = case.length * (case.length + 1) // 2 if name.startswith("dense") else scores
        return 2 * visible * case.batch * case.heads[0] * sum(case.dims) / milliseconds[name] / 1e9

    # The plain causal kernel solves another problem, and the standard benchmark checks it.
    wrong = {
        name for name in bursts if "dense" not in name and error_of(bursts[name].output, case, inputs) > _TOLERANCE
    }
    heads, dims = ("/".join(map(str, dict.fromkeys(pair))) for pair in (case.heads, case.dims))
    ours = [f"{case.title}, h{heads} d{dims}", f"{rate('fa3'):.0f}{' WRONG' * ('fa3' in wrong)}"]
    lines = []
    for peer in case.peers:
        best = max((name for name in bursts if name.startswith(peer)), key=rate, default=None)
        theirs = (
            [f"{rate(best):.0f}{' WRONG' * (best in wrong)}", times(rate("fa3") / rate(best))] if best else ["-", "-"]
        )
        lines.append([*ours, peer, *theirs])
    return lines, "fa3" not in wrong


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=list(GROUPS), help="default: all")
    options = parser.parse_args()
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    cases = [case for group in options.group for case in GROUPS[group]("cuda")]
    results = []
    for count, case in enumerate(cases, 1):
        show_progress(count, len(cases), case.title)
        results.append(measure(case))
        torch.cuda.empty_cache()
    print(f"BF16 on {torch.cuda.get_device_name()}: TFLOPs/s on the visible scores\n")
    print(table(["Case", "fa3", "peer", "its rate", "fa3 / peer"], [line for lines, _ in results for line in lines]))
    return 0 if all(right for _, right in results) else 1


if __name__ == "__main__":
    sys.exit(main())
