"""Sparse attention over a video: each block of queries sees the blocks of keys whose mean suits it best."""

import argparse

import torch

import fa3

BLOCK = 128


def best_blocks(q: torch.Tensor, k: torch.Tensor, share: float) -> torch.Tensor:
    """`(batch, heads, query blocks, entries)`, chosen on the device."""
    q_means, k_means = (x.unflatten(1, (-1, BLOCK)).mean(2).transpose(1, 2) for x in (q, k))
    return (q_means @ k_means.mT).topk(max(round(share * k_means.shape[2]), 1)).indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--frames", type=int, default=100, help="of 1,024 tokens each")
    parser.add_argument("--share", type=float, default=0.1, help="of the blocks that are visited")
    options = parser.parse_args()
    torch.manual_seed(0)
    tokens = 1024 * options.frames

    # Each of a frame's eight regions looks much the same in all frames, and its tokens attend to their like.
    regions = torch.randn(1, 8, 1, 4, 128, device=options.device).repeat(1, options.frames, BLOCK, 1, 1).flatten(1, 2)
    q, k, v = ((regions + 0.3 * torch.randn_like(regions)).bfloat16() for _ in range(3))
    mask = fa3.pack_blocks(best_blocks(q, k, options.share), (tokens, tokens))
    sparse, dense = fa3.forward(q, k, v, mask=mask).float(), fa3.forward(q, k, v).float()
    difference = float((sparse - dense).norm() / dense.norm())
    print(f"{tokens} tokens, {options.share:.0%} of the blocks: {difference:.1%} from dense attention")


if __name__ == "__main__":
    main()
