"""Times the backward pass alone on the standard shapes, against cuDNN."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fa3

from .check import relative_error
from .measure import has_hopper, reason_for, show_progress
from .report import table, times
from .shapes import STANDARD_LENGTHS, Shape, usual_shape
from .timing import Burst, race

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], torch.Tensor]
_TOLERANCE = 0.01


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


CONTENDERS: dict[str, Attend] = {
    "fa3": lambda q, k, v, causal: fa3.forward(q, k, v, causal=causal),
    "deterministic": lambda q, k, v, causal: fa3.forward(q, k, v, causal=causal, deterministic=True),
    "precise": lambda q, k, v, causal: fa3.forward(q, k, v, causal=causal, precise_gradients=True),
    "cudnn": _cudnn,
}


def exact_gradients(inputs: list[torch.Tensor], dout: torch.Tensor, causal: bool) -> list[torch.Tensor]:
    """Of the last head of the last sequence, in float64."""
    q, k, v = leaves = [tensor[-1, :, -1].detach().double().requires_grad_() for tensor in inputs]
    scores = q @ k.T / math.sqrt(q.shape[1])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return list(torch.autograd.grad(scores.softmax(-1) @ v, leaves, dout[-1, :, -1].double()))


class Backward:
    """A burst of backward passes. They run on their forward pass's stream, so that is the one captured."""

    def __init__(self, attend: Attend, inputs: list[torch.Tensor], dout: torch.Tensor, causal: bool) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            out = attend(q, k, v, causal)

        # The call must not hold `self`: in a cycle, a graph could be collected during another's capture.
        gradients: list[torch.Tensor] = []

        def call() -> torch.Tensor:
            gradients[:] = torch.autograd.grad(out, leaves, dout, retain_graph=True)
            return gradients[0]

        self.gradients, self.burst = gradients, Burst(call, stream=stream)

    def error(self, exact: list[torch.Tensor]) -> float:
        """The largest of the three. Infinite if any element is not finite."""
        if not all(gradient.isfinite().all() for gradient in self.gradients):
            return math.inf
        return max(relative_error(got[-1, :, -1], want) for got, want in zip(self.gradients, exact, strict=True))


def measure(shape: Shape) -> dict[str, tuple[float, float]]:
    """Each contender's TFLOPs/s and error."""
    inputs, passes = list(shape.random_inputs(torch.bfloat16)), {}
    dout = torch.randn_like(inputs[0])
    for name, attend in CONTENDERS.items():
        try:
            passes[name] = Backward(attend, inputs, dout, shape.causal)
        except RuntimeError as error:
            if name != "cudnn":
                raise
            print(f"cudnn is missing: {reason_for(error)}", file=sys.stderr)
    timed, exact = (
        race({name: each.burst for name, each in passes.items()}),
        exact_gradients(inputs, dout, shape.causal),
    )
    return {name: (2.5 * shape.flops / timed[name] / 1e9, each.error(exact)) for name, each in passes.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backward", description=__doc__)
    parser.add_argument("--head-dim", nargs="+", type=int, default=[128, 256])
    parser.add_argument("--length", nargs="+", type=int, default=STANDARD_LENGTHS)
    options = parser.parse_args()
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    shapes = [
        usual_shape(n, dim, causal) for dim in options.head_dim for causal in (False, True) for n in options.length
    ]
    lines, ratios, errors = [], [], dict.fromkeys(CONTENDERS, 0.0)
    for count, shape in enumerate(shapes, 1):
        show_progress(count, len(shapes), str(shape))
        found = measure(shape)
        torch.cuda.empty_cache()
        errors |= {name: max(errors[name], error) for name, (_, error) in found.items()}
        ratio = found["fa3"][0] / found["cudnn"][0] if "cudnn" in found else None
        ratios += [ratio] if ratio else []
        lines.append(
            [str(shape), *(f"{found[name][0]:.0f}" if name in found else "-" for name in CONTENDERS), times(ratio)]
        )
    print(f"BF16 backward on {torch.cuda.get_device_name()}: TFLOPs/s, counting 2.5 times the forward's\n")
    print(table(["batch x length", *CONTENDERS, "fa3 / cudnn"], lines))
    if ratios:
        print(f"\nGeometric mean {times(statistics.geometric_mean(ratios))}, worst {times(min(ratios))}")
    print("Largest errors:", ", ".join(f"{name} {error:.4f}" for name, error in errors.items()))
    return 0 if max(error for name, error in errors.items() if name != "cudnn") < _TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
