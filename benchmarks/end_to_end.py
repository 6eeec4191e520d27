"""Times a few layers of Llama-3-8B's shape in transformers: with SDPA, with fa3, and with SDPA switched to fa3."""

import argparse
import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import fa3

from .check import relative_error
from .measure import has_hopper
from .report import table, times

CONTENDERS = ("sdpa", "fa3", "sdpa+activate")
_TOLERANCE = 0.05
Work = Callable[[], torch.Tensor]


def make_model(layers: int) -> Any:
    import transformers

    fa3.integrations.transformers.register()
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=32768,
        eos_token_id=None,
        pad_token_id=0,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@contextlib.contextmanager
def running(model: Any, contender: str) -> Iterator[None]:
    model.set_attn_implementation("fa3" if contender == "fa3" else "sdpa")
    with fa3.integrations.torch.activate() if contender == "sdpa+activate" else contextlib.nullcontext():
        yield


def workloads(model: Any) -> dict[str, Work]:
    """Each returns something to compare."""
    tokens = torch.randint(1, model.config.vocab_size, (1, 16384), device="cuda")
    prompts = tokens.view(8, 2048)
    padding = torch.arange(2048, device="cuda") >= 200 * torch.arange(8, device="cuda")[:, None]

    @torch.no_grad()
    def prefill() -> torch.Tensor:
        return model.eval()(tokens, logits_to_keep=1).logits

    def train() -> torch.Tensor:
        model.train().zero_grad()
        model(tokens[:, :8192], labels=tokens[:, :8192], use_cache=False).loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    def generate(prompts: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        options = {"max_new_tokens": 32, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.eval().generate(prompts, attention_mask=mask.long(), **options).logits[0]

    return {
        "Prefill, 16k tokens": prefill,
        "Training step, 8k tokens": train,
        "Generate 32 after 2k": lambda: generate(prompts[:1], padding[:1]),
        "Generate 32 after 8 x 2k, padded": lambda: generate(prompts, padding),
    }


def _milliseconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def measure(model: Any, work: Work, rounds: int) -> tuple[dict[str, list[float]], float]:
    """Each contender's milliseconds in each round, and the largest difference from SDPA's result."""
    results, samples = {}, {name: list[float]() for name in CONTENDERS}
    for name in CONTENDERS:
        with running(model, name):
            results[name] = work().double()
    gc.collect()
    gc.freeze()  # or a full collection, as long as half a turn, lands in some contender's
    for turn in range(rounds):
        for name in CONTENDERS[turn % 3 :] + CONTENDERS[: turn % 3]:
            with running(model, name):
                time.sleep(0.05)
                samples[name].append(_milliseconds(work))
    difference = torch.tensor([relative_error(results[name], results["sdpa"]) for name in CONTENDERS]).max()
    return samples, float(difference)


def _gain(theirs: list[float], ours: list[float]) -> str:
    """The median of the rounds' ratios, since a host's speed drifts; and its standard error, from their quartiles."""
    lower, median, upper = statistics.quantiles(a / b for a, b in zip(theirs, ours, strict=True))
    return f"{times(median)} +- {0.93 * (upper - lower) / len(ours) ** 0.5:.3f}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.end_to_end", description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=21, help="four times as many halve the standard error")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    model, lines, correct = make_model(options.layers), [], True
    for title, work in workloads(model).items():
        samples, difference = measure(model, work, options.rounds)
        correct &= difference < _TOLERANCE
        gains = (_gain(samples["sdpa"], samples[name]) for name in CONTENDERS[1:])
        lines.append(
            [title, *(f"{statistics.median(each):.1f}" for each in samples.values()), *gains, f"{difference:.3f}"]
        )
    print(f"{options.layers} layers in BF16 on {torch.cuda.get_device_name()}: milliseconds\n")
    print(table(["End to end", *CONTENDERS, "fa3's gain", "activate's gain", "Difference"], lines))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
