"""Generation with continuous batching over a paged cache, every step a replay of one CUDA graph.

The model is one attention layer with random weights. Each request's result is checked against unpaged attention.
"""

import argparse
import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import fa3

HEADS, KV_HEADS, DIM, VOCABULARY = 8, 2, 128, 500
PAGES, PAGE_SIZE, MAX_PAGES = 256, 16, 32
MAX_REQUESTS, MAX_TOKENS = 4, 128  # in a step; a longer prompt is fed in chunks


@dataclass
class Request:
    tokens: list[int]
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    attended: list[torch.Tensor] = field(default_factory=list)  # kept only for the check


class Model:
    """A step reads and writes only these tensors, so the graph stays right when their values change."""

    def __init__(self, device: str) -> None:
        self.embedding = torch.randn(VOCABULARY, HEADS + 2 * KV_HEADS, DIM, device=device).bfloat16()
        self.unembedding = torch.randn(HEADS * DIM, VOCABULARY, device=device).bfloat16()
        self.caches = self.embedding.new_empty(2, PAGES, PAGE_SIZE, KV_HEADS, DIM).unbind()
        self.attended = self.embedding.new_empty(MAX_TOKENS, HEADS, DIM)
        self.tokens, self.predicted = torch.zeros(2, MAX_TOKENS, dtype=torch.int64, device=device)
        self.offsets = torch.zeros(MAX_REQUESTS + 1, dtype=torch.int32, device=device)
        self.cached, self.table = self.offsets.new_zeros(MAX_REQUESTS), self.offsets.new_zeros(MAX_REQUESTS, MAX_PAGES)

    def project(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.embedding[tokens].split([HEADS, KV_HEADS, KV_HEADS], dim=-2)

    def step(self) -> None:
        (q, k, v), (k_cache, v_cache) = self.project(self.tokens), self.caches
        fa3.append_kv(k, v, k_cache, v_cache, self.table, self.cached, cu_seqlens=self.offsets)
        lengths = self.cached + self.offsets.diff()
        fa3.forward_paged(
            q, k_cache, v_cache, self.table, lengths, cu_seqlens_q=self.offsets, causal=True, out=self.attended
        )
        torch.argmax(self.attended.flatten(1) @ self.unembedding, dim=1, out=self.predicted)

    def captured_step(self) -> Callable[[], None]:
        if not self.tokens.is_cuda:
            return self.step
        self.step()  # cuBLAS sets itself up outside a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay


def schedule(model: Model, running: list[Request], free_pages: list[int]) -> list[int]:
    """Fills in the step's inputs, and returns the offsets of the requests' tokens."""
    tokens: list[int] = []
    counts, cached, table = [0] * MAX_REQUESTS, [0] * MAX_REQUESTS, torch.full(model.table.shape, -1)
    for index, request in enumerate(running):
        room = MAX_TOKENS - len(tokens) - (len(running) - 1 - index)
        new = request.tokens[request.cached :][:room]
        while len(request.pages) * PAGE_SIZE < request.cached + len(new):
            request.pages.append(free_pages.pop())
        table[index, : len(request.pages)] = torch.tensor(request.pages)
        counts[index], cached[index] = len(new), request.cached
        tokens += new
    offsets = [0, *itertools.accumulate(counts)]
    model.tokens[: len(tokens)] = torch.tensor(tokens)
    model.offsets.copy_(torch.tensor(offsets))
    model.cached.copy_(torch.tensor(cached))
    model.table.copy_(table)
    return offsets


def generate(model: Model, requests: list[Request]) -> int:
    step, waiting, free_pages, steps = model.captured_step(), deque(requests), list(range(PAGES)), 0
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < MAX_REQUESTS:
            running.append(waiting.popleft())
        offsets = schedule(model, running, free_pages)
        step()
        steps, predicted = steps + 1, model.predicted.tolist()
        for request, (start, end) in zip(running, itertools.pairwise(offsets), strict=False):
            request.attended.append(model.attended[start:end].clone())
            request.cached += end - start
            if request.cached == len(request.tokens):
                request.tokens.append(predicted[end - 1])
            if len(request.tokens) == request.final_length:
                free_pages += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]
    return steps


def error_against_unpaged(model: Model, request: Request) -> float:
    tokens = torch.tensor([request.tokens[:-1]], device=model.tokens.device)
    q, k, v = (tensor.float().transpose(1, 2) for tensor in model.project(tokens))
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0]
    return float((torch.cat(request.attended).transpose(0, 1) - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    model, pick = Model(parser.parse_args().device), random.Random(0)
    prompts = [pick.choices(range(VOCABULARY), k=pick.randint(1, 400)) for _ in range(12)]
    requests = [Request(prompt, len(prompt) + pick.randint(1, 40)) for prompt in prompts]
    steps = generate(model, requests)
    worst = max(error_against_unpaged(model, request) for request in requests)
    if not worst < 0.005:
        raise SystemExit(f"Paged attention is {worst:.4f} off")
    print(f"{len(requests)} requests in {steps} steps. Each matches unpaged attention within {worst:.4f}.")


if __name__ == "__main__":
    main()
