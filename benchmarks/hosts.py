"""Times blocks of diffusers' models, and transformers' continuous batching, with SDPA and with fa3."""

import argparse
import copy
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fa3

from .check import relative_error
from .end_to_end import gain, make_model
from .measure import has_hopper
from .report import table

Contenders = dict[str, Callable[[], torch.Tensor]]
_TOLERANCE = 0.05
_MOST_OTHER_TOKENS = 0.25  # with random weights, rounding often changes which token is best


def flux_blocks(device: str, heads: int = 24, patches: int = 4096) -> Contenders:
    """One double and one single block of Flux, on an image of 1024 x 1024."""
    import diffusers

    with torch.device(device):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=heads)
        shapes = {"hidden_states": (1, patches, 64), "encoder_hidden_states": (1, 512, 4096), "timestep": (1,)}
        shapes |= {"pooled_projections": (1, 768), "img_ids": (patches, 3), "txt_ids": (512, 3)}
        return _with_each_attention(model, shapes)


def wan_block(device: str, heads: int = 40, latents: tuple[int, int, int] = (21, 60, 104)) -> Contenders:
    """One block of Wan 14B, on 81 frames of 480 x 832."""
    import diffusers

    with torch.device(device):
        model = diffusers.WanTransformer3DModel(num_layers=1, num_attention_heads=heads)
        shapes = {"hidden_states": (1, 16, *latents), "encoder_hidden_states": (1, 512, 4096), "timestep": (1,)}
        return _with_each_attention(model, shapes)


def _with_each_attention(model: Any, shapes: dict[str, Any]) -> Contenders:
    inputs = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    models = {name: copy.deepcopy(model).bfloat16().eval() for name in ("sdpa", "fa3", "fa3, fp8")}
    fa3.integrations.diffusers.activate(models["fa3"])
    fa3.integrations.diffusers.activate(models["fa3, fp8"], fp8=True)
    return {name: partial(lambda each: each(**inputs).sample, each) for name, each in models.items()}


def continuous_batching(model: Any, requests: int = 64, longest: int = 2048) -> Contenders:
    """Each gives the requests' first new tokens."""
    import transformers

    prompts = [torch.randint(1, model.config.vocab_size, (n,)).tolist() for n in torch.randint(8, longest, (requests,))]
    generation = transformers.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)
    options = {"max_batch_tokens": longest, "num_blocks": 8 * requests, "auto_switch_to_flash": False}
    known = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    prefix = "paged|" if "paged|sdpa" in transformers.AttentionInterface() else ""

    def run(name: str) -> torch.Tensor:
        model.set_attn_implementation(prefix + name)
        batching = transformers.ContinuousBatchingConfig(**{key: options[key] for key in options.keys() & known})
        results = model.generate_batch(prompts, generation, batching, progress_bar=False).values()
        return torch.tensor([each.generated_tokens[0] for each in sorted(results, key=lambda each: each.prompt_ids)])

    return {name: partial(run, name) for name in ("sdpa", "fa3")}


@torch.no_grad()
def measure(contenders: Contenders, rounds: int) -> tuple[list[list[str]], bool]:
    """A line for each contender, and whether all results are near SDPA's."""
    results, samples = {name: run() for name, run in contenders.items()}, {name: list[float]() for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            contenders[name]().flatten()[0].item()  # which waits for the GPU
            samples[name].append((time.perf_counter() - start) * 1000)
    lines, correct, want = [], True, results["sdpa"].double()
    for name, found in results.items():
        are_tokens = not found.is_floating_point()
        difference = float((found != want).float().mean()) if are_tokens else relative_error(found, want)
        correct &= difference < (_MOST_OTHER_TOKENS if are_tokens else _TOLERANCE)
        ratio = "-" if name == "sdpa" else gain(samples["sdpa"], samples[name])
        lines.append([name, f"{statistics.median(samples[name]):.2f}", ratio, f"{difference:.3f}"])
    return lines, correct


ROWS: dict[str, Callable[[], Contenders]] = {
    "Flux, two blocks, 4,608 tokens": lambda: flux_blocks("cuda"),
    "Wan, one block, 32,760 tokens": lambda: wan_block("cuda"),
    "generate_batch, 64 requests": lambda: continuous_batching(make_model(layers=4).eval()),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--match", default="", help="only the rows with this text in their title")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    lines, correct = [], True
    for title, make in ROWS.items():
        if options.match.lower() in title.lower():
            torch.manual_seed(0)
            found, is_near = measure(make(), options.rounds)
            lines += [[title, *line] for line in found]
            correct &= is_near
    print(f"BF16 with random weights on {torch.cuda.get_device_name()}\n")
    print(table(["Host", "Attention", "Milliseconds", "Gain", "Difference"], lines))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
