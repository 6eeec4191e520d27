"""Times fa3.sampling against sampling by a sort in PyTorch, and against FlashInfer if that is installed."""

import argparse
import functools
import importlib.util
import sys

import torch

from fa3 import sampling

from .measure import has_hopper
from .report import table, times
from .timing import Burst, race

FILTERS = {"top-k 50": (50, 1.0), "top-p 0.9": (0, 0.9), "both": (50, 0.9)}
CONTENDERS = ("fa3", "seeded", "from logits", "flashinfer", "sort", "topk")


def _cut(falling: torch.Tensor, top_p: float) -> torch.Tensor:
    if top_p >= 1:
        return falling
    through = falling.cumsum(1)
    return falling.where(through - falling < top_p * through[:, -1:], 0)


def _draw(falling: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """As torch.multinomial does, without its checks."""
    return tokens.gather(1, (falling / torch.empty_like(falling).exponential_()).argmax(1, keepdim=True))[:, 0]


def by_sort(probs: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    falling, tokens = probs.sort(descending=True)
    return _draw(_cut(falling[:, : top_k or None], top_p), tokens)


def by_topk(probs: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    falling, tokens = probs.topk(top_k)
    return _draw(_cut(falling, top_p), tokens)


def by_flashinfer(probs: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    theirs = importlib.import_module("flashinfer.sampling")
    if not top_k:
        return theirs.top_p_sampling_from_probs(probs, top_p)
    if top_p >= 1:
        return theirs.top_k_sampling_from_probs(probs, top_k)
    return theirs.top_k_top_p_sampling_from_probs(probs, top_k, top_p)


def passes_filters(probs: torch.Tensor, tokens: torch.Tensor, top_k: int, top_p: float) -> bool:
    if tokens.min() < 0:
        return False
    falling = probs.double().sort(descending=True).values[:, : top_k or None]
    least = _cut(falling, top_p + 1e-4)  # float32 sums may let a few more through
    return bool((probs.gather(1, tokens.long()[:, None])[:, 0] >= least.where(least > 0, 1).amin(1)).all())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 64, 256])
    options = parser.parse_args()
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    lines, correct = [], True
    for batch in options.batch:
        logits = 3 * torch.randn(batch, options.vocabulary, device="cuda")
        probs, seeds = logits.softmax(1), torch.arange(batch, device="cuda")
        contenders = {
            "fa3": functools.partial(sampling.top_k_top_p_sampling_from_probs, probs),
            "seeded": functools.partial(sampling.top_k_top_p_sampling_from_probs, probs, seed=seeds, position=seeds),
            "from logits": functools.partial(sampling.top_k_top_p_sampling_from_logits, logits),
            "sort": functools.partial(by_sort, probs),
            "topk": functools.partial(by_topk, probs),
        }
        if importlib.util.find_spec("flashinfer"):
            contenders["flashinfer"] = functools.partial(by_flashinfer, probs)
        for title, settings in FILTERS.items():
            names = [name for name in contenders if settings[0] or name != "topk"]
            bursts = {name: Burst(functools.partial(contenders[name], *settings)) for name in names}
            timed = race(bursts)
            wrong = [name for name in names if not passes_filters(probs, bursts[name].output, *settings)]
            correct &= not wrong
            cells = (
                f"{1000 * timed[name]:.1f}{' WRONG' * (name in wrong)}" if name in timed else "-" for name in CONTENDERS
            )
            lines.append([f"{batch} rows, {title}", *cells, times(timed["sort"] / timed["fa3"])])
    print(f"{options.vocabulary} float32 probabilities a row on {torch.cuda.get_device_name()}: microseconds\n")
    print(table(["Sampling", *CONTENDERS, "fa3's gain on sort"], lines))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
