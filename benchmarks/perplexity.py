"""Prints a pretrained model's perplexity with every attention layer in each of fa3's precisions.

Needs `transformers`. Without a GPU it runs fa3's CPU path, which rounds as the 8-bit kernels do.
"""

import argparse
from functools import partial
from typing import Any

import torch

import fa3

from .capture_qkv import DEFAULT_MODEL, sample_text
from .measure import has_hopper
from .report import table

MODES: dict[str, dict[str, bool]] = {
    "BF16": {},
    "int8=True": {"int8": True},
    "fp8=True": {"fp8": True},
    "fp8=True, fast": {"fp8": True, "fast_softmax": True},
}


def _attend(mode: dict[str, bool], module: Any, *tensors: torch.Tensor, **layer: Any) -> tuple[torch.Tensor, None]:
    q, k, v = (tensor.transpose(1, 2).bfloat16() for tensor in tensors[:3])
    options: dict[str, Any] = {"softcap": layer.get("softcap") or 0.0, "sinks": layer.get("s_aux"), **mode}
    window = (layer.get("sliding_window") or 0) - 1, -1
    out = fa3.forward(q, k, v, causal=True, softmax_scale=layer.get("scaling"), window_size=window, **options)
    return out.to(tensors[0].dtype), None


@torch.no_grad()
def measure(model: Any, windows: torch.Tensor) -> dict[str, tuple[float, float]]:
    """Each mode's perplexity, and the mean Kullback-Leibler divergence of its predictions from the first mode's."""
    from transformers import AttentionInterface

    sums = {name: torch.zeros(2, dtype=torch.float64) for name in MODES}
    for tokens in windows.to(model.device):
        first = None
        for name, mode in MODES.items():
            AttentionInterface.register("measured", partial(_attend, mode))
            model.set_attn_implementation("measured")
            predicted = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
            first = predicted if first is None else first
            divergence = torch.nn.functional.kl_div(predicted, first, reduction="batchmean", log_target=True)
            sums[name] += torch.stack((torch.nn.functional.nll_loss(predicted, tokens[1:]), divergence)).cpu()
    means = {name: total / len(windows) for name, total in sums.items()}
    return {name: (float(loss.exp()), float(divergence)) for name, (loss, divergence) in means.items()}


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a causal language model")
    parser.add_argument("--tokens", type=int, default=2048, help="of a window")
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(options.model)(sample_text(), return_tensors="pt", verbose=False).input_ids[0]
    if options.tokens < 2 or not 0 < options.tokens * options.windows <= len(ids):
        parser.error(f"--tokens must be at least 2, and times --windows from 2 to the text's {len(ids)}")
    device = "cuda" if has_hopper() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    found = measure(model, ids[: options.tokens * options.windows].view(options.windows, -1))
    lines = [
        [name, f"{perplexity:.3f}", f"{perplexity / found['BF16'][0] - 1:+.2%}", f"{divergence:.5f}"]
        for name, (perplexity, divergence) in found.items()
    ]
    print(f"{options.model} in float32 on {device}: {options.windows} windows of {options.tokens} tokens\n")
    print(table(["Attention", "Perplexity", "Against BF16", "Divergence"], lines))


if __name__ == "__main__":
    main()
