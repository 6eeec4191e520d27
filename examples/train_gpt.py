"""Trains a small GPT on Python's own source, with fa3 and with PyTorch's SDPA, and compares their losses."""

import argparse
import inspect
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import fa3

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
WIDTH, HEADS, LAYERS = 256, 4, 4
MODES: dict[str, Attention] = {
    "fa3": partial(fa3.forward, causal=True),
    "int8": partial(fa3.forward, causal=True, int8=True),
    "fp8": partial(fa3.forward, causal=True, fp8=True),
}


def with_sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.project(self.attention(*self.qkv(x).unflatten(2, (3, HEADS, -1)).unbind(2)).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, attention: Attention, length: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(length, WIDTH))
        self.layers = nn.Sequential(
            *(Block(attention) for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embed(tokens) + self.positions)


def train(attention: Attention, options: argparse.Namespace) -> list[float]:
    torch.manual_seed(0)
    text = torch.tensor(list((inspect.getsource(argparse) + inspect.getsource(inspect)).encode()))
    model, losses = Gpt(attention, options.length).to(options.device), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(options.steps):
        starts = torch.randint(len(text) - options.length, (options.batch, 1))
        tokens = text[starts + torch.arange(options.length + 1)].to(options.device)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in (("steps", 300), ("batch", 16), ("length", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["fa3"], help="fa3 is 16 bits")
    options = parser.parse_args()
    attentions = {name: MODES[name] for name in options.modes} | {"SDPA": with_sdpa}
    runs = [train(attention, options) for attention in attentions.values()]
    stride, gaps = max(options.steps // 6, 1), list[float]()
    print("steps", *(f"{name:>6}" for name in attentions))
    for end in range(stride, options.steps + 1, stride):
        means = [statistics.mean(losses[end - stride : end]) for losses in runs]
        gaps += (abs(mean / means[-1] - 1) for mean in means)
        print(f"{end:5}", *(f"{mean:6.3f}" for mean in means))
    if not all(gap < 0.02 for gap in gaps):
        raise SystemExit("The losses differ by more than 2%")
    print(f"fa3's loss follows SDPA's within {max(gaps):.2%}.")


if __name__ == "__main__":
    main()
