"""The plug-in under vLLM's own layers and metadata builders. tests/test_servers.py runs this for each release."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks.servers.absent import import_vllm
from support import BF16, FP16, TOLERANCE, error, offsets_of, ragged_reference

import_vllm()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.layers.attention import EncoderOnlyAttention  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.attention.selector import get_attn_backend  # noqa: E402

from benchmarks.servers.layers import BLOCK, LATENT, Layer, Shape, Step  # noqa: E402

PLAIN, MLA = Shape(8, 2, 128), Shape(16)
SHAPES = {
    "plain": PLAIN,
    "fp16": replace(PLAIN, dtype=FP16),
    "window and sinks": Shape(8, 1, 64, window=128, sinks=True),
    "soft cap": replace(PLAIN, softcap=2.0),
    "e4m3": replace(PLAIN, cache="fp8"),
    "e5m2": replace(PLAIN, cache="fp8_e5m2"),
    "head dim 512": Shape(8, 1, 512),
    "mla": MLA,
    "mla in e4m3": replace(MLA, cache="fp8"),
}
BATCHES = {
    "decode": ([1, 1, 1], [700, 1, 64]),
    "speculative": ([4, 4, 4], [700, 4, 65]),
    "mixed": ([1, 3, 40, 520], [700, 3, 300, 520]),
    "two prompts": ([1, 513, 520], [70, 513, 520]),
}


def expected(layer, step, causal=True):
    shape = layer.shape
    options = {"causal": causal, "softmax_scale": layer.module.impl.scale}
    k, v = (step.rows, step.rows[..., :LATENT]) if shape.is_latent else step.rows.chunk(2, 2)
    if shape.window:
        options["window_size"] = shape.window - 1, shape.window - 1
    options |= {"sinks": layer.sinks, "softcap": shape.softcap}
    out = ragged_reference(step.q, k, v, step.offsets, offsets_of(step.keys, "cpu"), **options)[0]
    if not shape.is_latent or step.queries[-1] <= 512:
        return [out]
    last = offsets_of([queries for queries in step.queries if queries > 512], "cpu")
    return out[: -last[-1]], ragged_reference(*(x[-last[-1] :] for x in step.expanded), last, last, **options)[0]


def assert_right(found, layer, step, causal=True):
    for ours, exact in zip(found, expected(layer, step, causal), strict=True):
        assert error(ours, exact) < TOLERANCE[layer.shape.dtype]


def prepare(shape, batch, device):
    layer, scale = Layer(shape, device), 1.0 if shape.cache == "auto" else 0.5
    # A 16-bit cache comes with scales too, which mean nothing.
    layer.module._k_scale.fill_(0.5), layer.module._v_scale.fill_(0.5)
    return layer, Step(shape, *batch, device, scale)


@pytest.mark.parametrize("name", SHAPES)
def test_every_kind_of_batch(device, name):
    for batch in BATCHES.values():
        layer, step = prepare(SHAPES[name], batch, device)
        metadata = layer.new_builder().build(0, step.common_metadata())
        assert type(layer.module.impl).__module__.startswith("fa3.")
        assert_right(layer.attend(step, metadata), layer, step)


@pytest.mark.parametrize("invariant", ["0", "1"])
@pytest.mark.parametrize("name", SHAPES)
def test_no_request_needs_a_kernel_that_the_start_left_out(stand_in, compiled_at_start, name, invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    for batch in (*BATCHES.values(), ([1] * 300, [3] * 300), ([2, 9], [9000, 9]), ([600], [600])):
        layer, step = prepare(SHAPES[name], batch, "cpu")
        layer.attend(step, layer.new_builder().build(0, step.common_metadata()))
    assert {program.title for program in set(stand_in.programs) - compiled_at_start} == set() != compiled_at_start


def test_scales_of_each_head_and_padding(device):
    layer, step = prepare(SHAPES["e4m3"], BATCHES["speculative"], device)
    scales = torch.tensor([0.5, 2.0], device=device)
    layer.module._k_scale = layer.module._v_scale = scales
    step.rows = step.rows * (2 * scales[:, None]).to(BF16)
    step.q, step.out = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 4), value=math.nan) for x in (step.q, step.out))
    assert_right(layer.attend(step, layer.new_builder().build(0, step.common_metadata())), layer, step)


@pytest.mark.parametrize("name", ["plain", "window and sinks"])
def test_requests_that_are_not_causal(device, name):
    layer, step = prepare(SHAPES[name], ([200, 3, 150], [400, 3, 150]), device)
    for causal in (False, torch.tensor([0, 1, 1], dtype=torch.int32, device=device)):
        assert_right(
            layer.attend(step, layer.new_builder().build(0, step.common_metadata(causal))), layer, step, causal
        )


def test_a_shared_prefix(device):
    """Releases that have cascade attention then use it."""
    layer, step = prepare(Shape(8, 1, 64, sinks=True), ([1, 5, 1], [300, 300, 300]), device)
    step.table[1:, :16] = step.table[0, :16]
    step.rows.view(3, 300, 1, -1)[1:, : 16 * BLOCK] = step.rows[: 16 * BLOCK]
    metadata = layer.new_builder().build(16 * BLOCK, step.common_metadata())
    assert getattr(metadata, "use_cascade", True)
    assert_right(layer.attend(step, metadata), layer, step)


@pytest.mark.parametrize("invariant", ["0", "1"])
def test_an_encoder(device, invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    layer, step = prepare(PLAIN, ([70, 1, 300],) * 2, device)
    with set_current_vllm_config(layer.config), set_default_torch_dtype(BF16):
        encoder = EncoderOnlyAttention(8, 128, 128**-0.5, num_kv_heads=2, prefix="encoder")
    metadata = layer.new_builder().build(0, step.common_metadata(False))
    out = encoder.impl.forward(encoder, step.q, *step.rows.chunk(2, 2), encoder.kv_cache, metadata, step.out)
    assert_right([out], layer, step, False)


@pytest.mark.parametrize("name", ["plain", "mla"])
def test_batch_invariance(device, name, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, step = prepare(SHAPES[name], ([1, 3, 40, 520], [5000, 3, 300, 520]), device)
    builder = layer.new_builder()
    together = [x.clone() for x in layer.attend(step, builder.build(0, step.common_metadata()))]
    assert_right(together, layer, step)
    step.queries, step.keys, step.offsets = [1], [5000], step.offsets[:2]
    step.lengths, step.table = step.lengths[:1], step.table[:1]
    assert torch.equal(layer.attend(step, builder.build(0, step.common_metadata()))[0][0], together[0][0])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "batch"), [("window and sinks", "mixed"), ("e4m3", "mixed"), ("mla", "speculative")])
def test_a_full_graph_follows_the_batch(name, batch):
    layer, step = prepare(SHAPES[name], BATCHES[batch], "cuda")
    lengths = step.lengths.clone()
    step.lengths.fill_(1)  # as vLLM captures
    metadata = layer.new_builder().build(0, step.common_metadata())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer.attend(step, metadata)
    step.lengths.copy_(lengths)
    graph.replay()
    assert_right(results, layer, step)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head_size": 520}, "head_size not supported"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype not supported"),
        ({"use_mm_prefix": True}, "partial multimodal token full attention"),
        ({"head_size": 576, "use_mla": True, "use_sparse": True}, "sparse not supported"),
    ],
)
def test_vllm_does_not_quietly_take_another_back_end(options, reason):
    with set_current_vllm_config(Layer(PLAIN, "cpu").config), pytest.raises(NotImplementedError, match=reason):
        get_attn_backend(**{"head_size": 64, "dtype": BF16, "kv_cache_dtype": "auto"} | options)


def test_other_refusals():
    with pytest.raises(NotImplementedError, match="ALiBi"):
        Layer(PLAIN, "cpu", alibi_slopes=[0.5] * 8)
    config = Layer(PLAIN, "cpu").config
    config.parallel_config.decode_context_parallel_size = 2
    with set_current_vllm_config(config), pytest.raises(NotImplementedError, match="decode context parallelism"):
        get_attn_backend(72, BF16, "auto")
