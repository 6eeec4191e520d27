"""Times a few layers of Llama-3-8B's shape in transformers: with SDPA, with fa3, and with SDPA switched to fa3."""

import argparse
import contextlib
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

import fa3

from .check import relative_error
from .measure import has_hopper
from .report import table, times

CONTENDERS = ("sdpa", "fa3", "sdpa+activate")
_TOLERANCE = 0.05
_TURN_TOKENS = 4
_LOSS_TOKENS = 8192  # the logits of 32k would not fit an H100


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


class Stopwatch:
    """Lets the contenders take turns at the steps of a piece of work, and adds up each one's time."""

    def __init__(self, model: Any, order: Iterable[str]) -> None:
        self.milliseconds = dict.fromkeys(CONTENDERS, 0.0)
        self._model, self._order, self._activation = model, itertools.cycle(order), contextlib.ExitStack()

    def start(self) -> None:
        self._contender = next(self._order)
        if self._contender == "sdpa+activate":
            self._activation.enter_context(fa3.integrations.torch.activate())
        self._model.set_attn_implementation("fa3" if self._contender == "fa3" else "sdpa")
        torch.cuda.synchronize()
        self._start = time.perf_counter()

    def stop(self) -> None:
        torch.cuda.synchronize()
        self.milliseconds[self._contender] += (time.perf_counter() - self._start) * 1000
        self._activation.close()

    def next_step(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """A logits processor, which `generate` calls once for each token."""
        if tokens.shape[1] % _TURN_TOKENS == 0:
            self.stop()
            self.start()
        return logits


Work = Callable[[Stopwatch], torch.Tensor]


def workloads(model: Any) -> dict[str, Work]:
    """Each returns something to compare."""
    tokens = torch.randint(1, model.config.vocab_size, (1, 32768), device="cuda")
    prompts = tokens[:, :16384].view(8, 2048)
    padding = torch.arange(2048, device="cuda") >= 200 * torch.arange(8, device="cuda")[:, None]

    @torch.no_grad()
    def prefill(_: Stopwatch) -> torch.Tensor:
        return model.eval()(tokens[:, :16384], logits_to_keep=1).logits

    def train(length: int, _: Stopwatch) -> torch.Tensor:
        model.train().zero_grad()
        labels = tokens[:, length - _LOSS_TOKENS : length]
        model(tokens[:, :length], labels=labels, logits_to_keep=_LOSS_TOKENS, use_cache=False).loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    def generate(batch: int, watch: Stopwatch) -> torch.Tensor:
        options = {"max_new_tokens": 32, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        inputs = {"input_ids": prompts[:batch], "attention_mask": padding[:batch].long()}
        return model.eval().generate(**inputs, logits_processor=[watch.next_step], **options).logits[0]

    return {
        "Prefill, 16k tokens": prefill,
        "Training step, 8k tokens": partial(train, 8192),
        "Training step, 32k tokens": partial(train, 32768),
        "Generate 32 after 2k": partial(generate, 1),
        "Generate 32 after 8 x 2k, padded": partial(generate, 8),
    }


def measure(model: Any, work: Work, rounds: int) -> tuple[dict[str, list[float]], float]:
    """Each contender's milliseconds in each round, and the largest difference from SDPA's result.

    A round does the work three times, so that each contender has each step once. Short turns let a host's
    changing speed fall on all alike.
    """

    def run(order: Sequence[str]) -> tuple[torch.Tensor, dict[str, float]]:
        watch = Stopwatch(model, order)
        time.sleep(0.05)
        watch.start()
        result = work(watch)
        watch.stop()
        return result, watch.milliseconds

    results = {name: run([name])[0].double() for name in CONTENDERS}
    gc.collect()
    gc.freeze()  # or a full collection, as long as many steps, lands in some contender's
    samples = {name: list[float]() for name in CONTENDERS}
    for turn in range(rounds):
        order = CONTENDERS[:: -1 if turn % 2 else 1]
        runs = [run(order[first:] + order[:first])[1] for first in range(len(order))]
        for name in CONTENDERS:
            samples[name].append(sum(each[name] for each in runs))
    difference = torch.tensor([relative_error(results[name], results["sdpa"]) for name in CONTENDERS]).max()
    return samples, float(difference)


def gain(theirs: list[float], ours: list[float]) -> str:
    """The median of the rounds' ratios, since a host's speed drifts; and its standard error, from their quartiles."""
    lower, median, upper = statistics.quantiles(a / b for a, b in zip(theirs, ours, strict=True))
    return f"{times(median)} +- {0.93 * (upper - lower) / len(ours) ** 0.5:.3f}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.end_to_end", description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=21, help="four times as many halve the standard error")
    parser.add_argument("--match", default="", help="only the rows with this text in their title")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    model, lines, correct = make_model(options.layers), [], True
    for title, work in workloads(model).items():
        if options.match.lower() not in title.lower():
            continue
        samples, difference = measure(model, work, options.rounds)
        correct &= difference < _TOLERANCE
        gains = (gain(samples["sdpa"], samples[name]) for name in CONTENDERS[1:])
        lines.append(
            [title, *(f"{statistics.median(each):.1f}" for each in samples.values()), *gains, f"{difference:.3f}"]
        )
    print(f"{options.layers} layers in BF16 on {torch.cuda.get_device_name()}: milliseconds\n")
    print(table(["End to end", *CONTENDERS, "fa3's gain", "activate's gain", "Difference"], lines))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
