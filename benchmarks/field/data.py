"""A case's tensors, and the check of a result against float64."""

import itertools
import math
from collections.abc import Sequence

import torch

from fa3._base.scaled_rows import pack_rows, unpack_rows

from ..check import relative_error
from ..serving_cases import paginate
from .cases import Case
from .patterns import pattern_of

_SAMPLED_ROWS = 256


class Data:
    """Seeded noise. Tensors are (token, head, dim) with the sequences end to end, which a dense batch only views."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        torch.manual_seed(0)

        def noise(lengths: tuple[int, ...], heads: int, dim: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.randn(sum(lengths), heads, dim, device=device, dtype=torch.bfloat16).to(dtype)

        self.case = case
        self.q = noise(case.queries, case.heads, case.dim, case.dtype)
        self.k, self.v = (noise(case.keys, case.kv_heads, dim, case.storage) for dim in (case.dim, case.value_dim))
        self.dout = noise(case.queries, case.heads, case.value_dim, torch.bfloat16)
        self.q_offsets, self.k_offsets = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (case.queries, case.keys)
        )
        self.lengths = self.k_offsets.diff()
        self.pattern = pattern_of(case, device)
        self.bias = None
        if case.learned_bias:
            self.bias = noise((case.heads,), case.queries[0], case.keys[0], torch.bfloat16)[None].requires_grad_()
        if case.page_size:
            self._paginate()

    def _paginate(self) -> None:
        case, rows = self.case, pack_rows(self.k) if self.case.top_k else self.k
        caches, (table,) = paginate(
            rows[None] if case.latent else torch.stack((rows, self.v)), self.lengths, case.page_size
        )
        self.k_cache, self.v_cache = caches[0], caches[-1] if case.top_k else caches[-1, ..., : case.value_dim]
        self.table = table.clamp(min=0)  # a peer may follow entries past a request's end
        if case.top_k:
            self.k = unpack_rows(rows)
            self.picked = torch.rand(len(self.q), case.keys[0], device=rows.device).argsort()[:, : case.top_k]
            pages = table.repeat_interleave(case.queries[0], 0).gather(1, self.picked // case.page_size)
            self.indices = (pages * case.page_size + self.picked % case.page_size).int()
        if case.latent:
            self.v = self.k[..., : case.value_dim]

    def batched(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(0, (len(self.case.queries), -1))


class Exact:
    """The output, and in training the gradients, of the last KV head in the first, last and longest sequences.

    A bias's gradient is that of the last head, from all sequences.
    """

    def __init__(self, data: Data) -> None:
        case = data.case
        self._group = case.heads // case.kv_heads
        sequences = {0, len(case.keys) - 1, case.keys.index(max(case.keys))}
        self._parts = [self._solve(data, sequence) for sequence in sequences]
        self._dbias = None if data.bias is None else _bias_gradient(data, data.bias)

    def _solve(self, data: Data, sequence: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each result, the tokens that are checked and their values."""
        case, device = data.case, data.q.device
        queries, keys = case.queries[sequence], case.keys[sequence]
        rows, columns = torch.arange(queries, device=device), torch.arange(keys, device=device)
        if not case.train:  # dK and dV need every row
            rows = torch.linspace(0, queries - 1, min(queries, _SAMPLED_ROWS), device=device).long()
        q_tokens, k_tokens = rows + data.q_offsets[sequence], columns + data.k_offsets[sequence]
        q, k, v = leaves = [
            tensor[:, -heads:].double()[tokens].requires_grad_(case.train)
            for tensor, tokens, heads in ((data.q, q_tokens, self._group), (data.k, k_tokens, 1), (data.v, k_tokens, 1))
        ]
        hidden, outputs = ~case.sees(rows[:, None] + keys - queries, columns), []
        if case.top_k:
            hidden = torch.ones(len(rows), keys, dtype=torch.bool, device=device).scatter_(
                1, data.picked[q_tokens], False
            )
        for head in range(-self._group, 0):  # one at a time, as the scores take a gigabyte
            if data.pattern:
                hidden = ~data.pattern.sees(0, case.heads + head, rows[:, None], columns)
            scores = (q[:, head] @ k[:, 0].T / math.sqrt(case.dim)).masked_fill(hidden, -math.inf)
            if data.bias is not None:
                scores = scores + data.bias.detach()[0, head]
            out = scores.softmax(-1) @ v[:, 0]
            if case.train:
                out.backward(data.dout[q_tokens, head].double())
            outputs.append(out.detach())
        gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        return list(zip((q_tokens, q_tokens, k_tokens, k_tokens), (torch.stack(outputs, 1), *gradients), strict=False))

    def error(self, results: Sequence[torch.Tensor]) -> float:
        """The largest over the output and any gradients. Infinite if any element, checked or not, is not finite."""
        if not all(result.isfinite().all() for result in results):
            return math.inf
        errors = [] if self._dbias is None else [relative_error(results[4][0, -1], self._dbias)]
        errors += (
            relative_error(result.flatten(0, -3)[tokens, -exact.shape[1] :], exact)
            for part in self._parts
            for result, (tokens, exact) in zip(results[:4], part, strict=True)
        )
        return max(errors)


def _bias_gradient(data: Data, bias: torch.Tensor) -> torch.Tensor:
    q, k, v, dout = (data.batched(tensor)[:, :, -1].double() for tensor in (data.q, data.k, data.v, data.dout))
    own = bias.detach()[0, -1].double().requires_grad_()
    return torch.autograd.grad((q @ k.mT / math.sqrt(data.case.dim) + own).softmax(-1) @ v, own, dout)[0]
