"""The problems on which ragged batches, windows, masks and the other features are timed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Rule = Callable[[Any, Any, Any, Any], Any]  # (batch, head, q_index, kv_index) -> visible, as FlexAttention's mask_mod
LENGTH = 16384
UNEVEN = (5213, 97, 1840, 3071, 402, 2650, 33, 1291, 760, 1027)
_ONE_LONG = (*[150] * 16, 11584, *[150] * 16)
_SHORT = tuple(256 + sign * (index * 157 % 241) for index in range(32) for sign in (-1, 1))


@dataclass(frozen=True)
class Case:
    """A ragged batch is described as one sequence with a document mask."""

    title: str
    peers: tuple[str, ...]  # out of "upstream", "flex" and "dense", which is fa3's plain causal kernel
    visible: Rule | None  # what `options` amount to
    options: dict[str, Any] = field(default_factory=dict)
    as_mask: bool = False  # `visible` is passed as a packed mask
    lengths: tuple[int, ...] = ()
    batch: int = 1
    length: int = LENGTH
    heads: tuple[int, int] = (16, 16)
    dims: tuple[int, int] = (128, 128)

    def random_inputs(self) -> list[torch.Tensor]:
        generator = torch.Generator("cuda").manual_seed(0)
        (heads, kv_heads), (head_dim, value_dim) = self.heads, self.dims
        return [
            torch.randn(self.batch, self.length, *sizes, device="cuda", generator=generator).bfloat16()
            for sizes in ((heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim))
        ]

    def mask(self, rows: torch.Tensor) -> torch.Tensor:
        """Every rule here is the same for all sequences and heads."""
        keys = torch.arange(self.length, device=rows.device)
        return self.visible(0, 0, rows[:, None], keys) if self.visible else keys.expand(len(rows), -1) >= 0


def _causal(_batch: Any, _head: Any, q_index: Any, kv_index: Any) -> Any:
    return q_index >= kv_index


def _in_documents(lengths: tuple[int, ...], device: str) -> Rule:
    document = torch.repeat_interleave(torch.tensor(lengths, device=device)).int()
    return lambda _batch, _head, q_index, kv_index: (document[q_index] == document[kv_index]) & (q_index >= kv_index)


def _ragged(device: str) -> list[Case]:
    return [
        Case(
            f"ragged causal, {len(lengths)} sequences of {min(lengths)} to {max(lengths)}",
            ("upstream",),
            _in_documents(lengths, device),
            {"causal": True},
            lengths=lengths,
            length=sum(lengths),
            heads=(32, 8),
        )
        for lengths in (UNEVEN, _ONE_LONG, _SHORT)
    ]


def _dims(_device: str) -> list[Case]:
    kinds: list[tuple[str, tuple[int, int], tuple[int, int], dict[str, Any]]] = [
        ("soft cap 50", (8, 4), (256, 256), {"softcap": 50.0}),
        ("plain", (32, 32), (96, 96), {}),
        ("plain", (16, 16), (192, 128), {}),
    ]
    return [
        Case(
            f"{title}{', causal' * causal}, {batch}x{length}",
            ("upstream",),
            _causal if causal else None,
            options | {"causal": causal},
            batch=batch,
            length=length,
            heads=heads,
            dims=dims,
        )
        for title, heads, dims, options in kinds
        for causal, (batch, length) in itertools.product((False, True), ((8, 2048), (2, 8448)))
    ]


def _window(_device: str) -> list[Case]:
    def visible(_batch: Any, _head: Any, q_index: Any, kv_index: Any) -> Any:
        return (q_index >= kv_index) & (q_index - kv_index <= 1024)

    options = {"window_size": (1024, 0)}
    return [Case("window 1024", ("dense", "flex"), visible, options, heads=heads) for heads in ((16, 16), (32, 8))]


def _masks(device: str) -> list[Case]:
    blocks = LENGTH // 128
    scores = torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(0)).fill_diagonal_(0)
    chosen = (scores <= scores.flatten().kthvalue(blocks**2 // 4).values).to(device)

    def block_sparse(_batch: Any, _head: Any, q_index: Any, kv_index: Any) -> Any:
        return chosen[q_index // 128, kv_index // 128]

    return [
        Case("causal as a packed mask", ("dense",), _causal, as_mask=True),
        Case(f"causal within {len(UNEVEN)} documents", ("flex",), _in_documents(UNEVEN, device), as_mask=True),
        Case("25% of 128 x 128 blocks", ("flex",), block_sparse, as_mask=True),
    ]


def _hooks(device: str) -> list[Case]:
    slopes = torch.exp2(-torch.arange(1, 17, device=device) / 2)
    biases = torch.randn(16, 257, generator=torch.Generator().manual_seed(0)).to(device)

    def alibi(score: Any, _batch: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return score + slopes[head] * (kv_index - q_index)

    def relative_position(score: Any, _batch: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        return score + biases[head, (kv_index - q_index).clamp(-128, 128) + 128]

    hooks = {"ALiBi": alibi, "relative-position bias": relative_position}
    return [
        Case(f"{name}, causal", ("flex",), _causal, {"causal": True, "score_mod": hook}) for name, hook in hooks.items()
    ]


# Each takes the device of the tensors that its rules read.
GROUPS = {"ragged": _ragged, "dims": _dims, "window": _window, "masks": _masks, "hooks": _hooks}
