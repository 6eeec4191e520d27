"""Saves the Q, K and V that a pretrained model's attention layers see, for `benchmarks.fp8_accuracy --captured`.

Needs `transformers`, and no GPU. The text is Python's own language reference, which every installation has.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from .shapes import Inputs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sample_text() -> str:
    return "\n".join(topics[name] for name in ("execmodel", "compound", "specialnames", "types"))


def capture(model_name: str, tokens: int) -> list[Inputs]:
    """For each layer, BF16 (batch, seq, heads, dim) tensors, after the rotary embedding."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers: list[Inputs] = []

    def record(_module: Any, *tensors: torch.Tensor, scaling: float | None = None, **_: Any) -> tuple[Any, None]:
        q, k, v = tensors[:3]
        standard_q = q if scaling is None else q * scaling * q.shape[3] ** 0.5
        saved = [tensor.transpose(1, 2).bfloat16().contiguous() for tensor in (standard_q, k, v)]
        layers.append((saved[0], saved[1], saved[2]))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(model_name, attn_implementation="record", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    ids = tokenizer(sample_text(), return_tensors="pt", truncation=True, max_length=tokens)
    with torch.no_grad():
        model(ids.input_ids, use_cache=False)
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capture_qkv", description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a causal language model")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--layers", type=int, nargs="+", help="default: five, evenly spread")
    options = parser.parse_args()
    layers = capture(options.model, options.tokens)
    chosen = options.layers or [round(i * (len(layers) - 1) / 4) for i in range(5)]
    torch.save({f"{options.model.split('/')[-1]} layer {index}": layers[index] for index in chosen}, options.output)
    print(f"Wrote layers {chosen} to {options.output}")


if __name__ == "__main__":
    main()
