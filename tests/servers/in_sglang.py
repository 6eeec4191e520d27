"""The plug-in under SGLang's own back end and its metadata. tests/test_servers.py runs this for each release."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.servers.absent import import_sglang
from paged import Batch
from support import BF16, E5M2, FP8, FP8_LSE_SLACK, TOLERANCE, compare, error, offsets_of, ragged_reference

import_sglang()

from sglang.srt.configs.model_config import AttentionArch  # noqa: E402
from sglang.srt.layers.attention import flashattention_backend  # noqa: E402
from sglang.srt.layers.radix_attention import RadixAttention  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardMode  # noqa: E402

CACHE_NAMES = {BF16: "auto", FP8: "fp8_e4m3", E5M2: "fp8_e5m2"}
KEYS, DRAFTS = [700, 4, 65], 4
QUERIES = {ForwardMode.DECODE: [1] * 3, ForwardMode.TARGET_VERIFY: [DRAFTS] * 3, ForwardMode.EXTEND: [300, 1, 65]}


class Unset(SimpleNamespace):
    """Settings of which all others are off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """What a running server has for the whole process."""
    deterministic = Unset()
    found = {
        "get_spec": Unset(speculative_num_draft_tokens=DRAFTS),
        "get_parallel": Unset(attn_tp_size=1, attn_cp_size=1),
        "get_exec": Unset(deterministic=deterministic),
        "get_schedule": Unset(),
        "get_device_capability": (9, 0),
        "unified_mla_hooks": Unset(),
        **dict.fromkeys(("current_device_index", "get_kv_shard_pool", "is_cp_active", "is_cp_sharded_padded"), None),
        "_load_fa4_kernels": (None, None),
    }
    for name, value in found.items():
        monkeypatch.setattr(flashattention_backend, name, lambda *_, value=value, **__: value, raising=False)
    return deterministic


class Server:
    """The back end of a model with one layer, whose pool of keys holds a batch."""

    def __init__(self, device, mode, storage=BF16, page_size=1, dims=(128, 128), runner=(), config=(), **layer):
        self.is_latent, heads = dims[0] == 576, (16, 1) if dims[0] > 256 else (8, 2)
        self.batch = batch = Batch(
            device, QUERIES[mode], KEYS, storage=storage, page_size=page_size, heads=heads, dims=dims
        )
        k_cache, v_cache = (cache.flatten(0, 1).contiguous() for cache in (batch.k_cache, batch.v_cache))
        if self.is_latent:
            batch.v = batch.k[..., :512]
        slots = torch.zeros(3, 1024, dtype=torch.int32)
        slots[torch.arange(1024) < torch.tensor(KEYS)[:, None]] = (batch.slots[0] * page_size + batch.slots[1]).int()
        stored = Unset(kv=lambda: (k_cache, v_cache), key=lambda: k_cache)
        pool = Unset(get_kv_buffer=lambda _: stored.kv(), get_key_buffer=lambda _: k_cache)
        pool.layer_router = Unset(read=lambda _: stored, routes_to=lambda _: False)
        self.layer = RadixAttention(heads[0], dims[0], 0.1, heads[1], 0, v_head_dim=dims[1], **layer)
        self.layer.sinks = torch.linspace(-1, 6, heads[0]).to(device, BF16) if "sliding_window_size" in layer else None
        if storage != BF16:
            self.layer.k_scale, self.layer.v_scale = torch.tensor([0.5, 2.0], device=device)
        model_config = Unset(head_dim=dims[0], context_len=1024, get_num_kv_heads=lambda _: heads[1])
        model_config.attention_arch = AttentionArch.MLA if self.is_latent else AttentionArch.MHA
        model_config.hf_text_config = Unset(num_attention_heads=heads[0], **dict(config))
        model_config.is_multimodal = bool(config)
        arguments = {
            "model": self.layer,
            "model_config": model_config,
            "server_args": Unset(),
            "ps": Unset(tp_size=1, attn_cp_size=1),
            "runner_ids": Unset(),
            "req_to_token_pool": Unset(req_to_token=slots.to(device), row_width=1024, size=3),
            "token_to_kv_pool": pool,
            "kv_cache_dtype": storage,
            "kv_cache_dtype_str": CACHE_NAMES[storage],
        }
        runner = Unset(device=device, dtype=BF16, page_size=page_size, **arguments | dict(runner))
        self.backend, self.mode = flashattention_backend.FlashAttentionBackend(runner), mode
        self.backend._ring_seq_lens = lambda _, __, lengths: lengths
        self.step = self._step(device)
        self.backend.init_forward_metadata(self.step)

    def _step(self, device):
        queries, lengths = QUERIES[self.mode], torch.tensor(KEYS) - DRAFTS * self.mode.is_target_verify()
        return Unset(
            forward_mode=self.mode,
            batch_size=3,
            req_pool_indices=torch.arange(3, device=device),
            seq_lens=lengths.to(device),
            seq_lens_cpu=lengths,
            extend_seq_lens=torch.tensor(queries, device=device),
            extend_seq_lens_cpu=queries,
            extend_prefix_lens_cpu=[keys - own for keys, own in zip(KEYS, queries, strict=True)],
        )

    def attend(self):
        forward = self.backend.forward_decode if self.mode.is_decode() else self.backend.forward_extend
        out = forward(self.batch.q.flatten(1), None, None, self.layer, self.step, sinks=self.layer.sinks)
        return out.unflatten(1, (self.layer.tp_q_head_num, -1))

    def assert_right(self, out):
        batch, layer, storage = self.batch, self.layer, self.batch.k.dtype
        options = {"softcap": layer.logit_cap, "window_size": (layer.sliding_window_size, -1), "sinks": layer.sinks}
        if storage != BF16:
            batch.q, options = batch.q.to(storage), options | {"k_descale": 0.5, "v_descale": 2.0}
        exact = batch.reference(causal=True, softmax_scale=0.1, **options)[0]
        assert error(out, exact) < TOLERANCE[FP8 if storage == FP8 else BF16]


MODELS = {
    "plain": {},
    "pages of 64": {"page_size": 64},
    "window and sinks": {"sliding_window_size": 127, "dims": (64, 64)},
    "soft cap": {"logit_cap": 2.0},
    "e4m3": {"storage": FP8},
    "e5m2": {"storage": E5M2},
    "head dim 512": {"dims": (512, 512)},
    "mla": {"dims": (576, 512)},
}


@pytest.mark.parametrize(("name", "mode"), itertools.product(MODELS, QUERIES), ids=lambda x: getattr(x, "name", x))
def test_every_kind_of_batch(device, name, mode):
    server = Server(device, mode, **MODELS[name])
    server.assert_right(server.attend())


@pytest.mark.parametrize("name", MODELS)
def test_no_request_needs_a_kernel_that_the_start_left_out(stand_in, compiled_at_start, name):
    for mode in QUERIES:
        Server("cpu", mode, **MODELS[name]).attend()
    assert {program.title for program in set(stand_in.programs) - compiled_at_start} == set() != compiled_at_start


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_prefill_of_mla_over_expanded_heads(device, settings, deterministic):
    settings.enable_deterministic_inference = deterministic
    server = Server(device, ForwardMode.EXTEND, dims=(576, 512), runner={"server_args": settings})
    assert server.backend.num_splits == deterministic
    server.step.attn_attend_prefix_cache, server.step.mha_return_lse = False, True
    offsets = offsets_of(QUERIES[ForwardMode.EXTEND], device)
    q, k, v = (torch.randn(366, 4, dim, device=device).bfloat16() for dim in (192, 192, 128))
    layer = RadixAttention(4, 192, 0.1, 4, 0, v_head_dim=128)
    out, lse = server.backend.forward_extend(q, k, v, layer, server.step, save_kv_cache=False)
    compare((out, lse.T), ragged_reference(q, k, v, offsets, offsets, causal=True, softmax_scale=0.1), TOLERANCE[BF16])


@pytest.mark.parametrize("storage", [BF16, FP8], ids=str)
def test_a_call_with_a_request_for_each_draft(device, storage):
    """A tree of drafts ends with one, whose descales still have the batch's rows."""
    server, batch = (
        Server(device, ForwardMode.DECODE),
        Batch(device, [1] * 6, [1, 2, 2, 3, 1, 4], dtype=storage, page_size=1),
    )
    call, descale = server.backend.flash_attn_with_kvcache, torch.tensor(0.5, device=device).expand(3, 2)
    cache = {
        "k_cache": batch.k_cache,
        "v_cache": batch.v_cache,
        "page_table": batch.table,
        "cache_seqlens": batch.lengths,
    }
    options = {"causal": False, "softmax_scale": 0.1, "k_descale": descale, "v_descale": descale, "ver": 3}
    found = call(q=batch.q, **cache, cu_seqlens_q=batch.offsets, max_seqlen_q=1, return_softmax_lse=True, **options)
    scale = 0.5 if storage == FP8 else None
    compare(found, batch.reference(softmax_scale=0.1, k_descale=scale, v_descale=scale), TOLERANCE[BF16], FP8_LSE_SLACK)
    with pytest.raises(NotImplementedError, match="attention with rel_bias"):
        call(q=batch.q, **cache, cu_seqlens_q=batch.offsets, max_seqlen_q=1, rel_bias=descale, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "e4m3", "mla"])
def test_a_graph_follows_the_lengths(name):
    server = Server("cuda", ForwardMode.DECODE, **MODELS[name])
    lengths = server.backend.forward_metadata.cache_seqlens_int32.fill_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = server.attend()
    lengths.copy_(server.batch.lengths)
    graph.replay()
    server.assert_right(out)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"runner": {"kv_cache_dtype": torch.float4_e2m1fn_x2, "kv_cache_dtype_str": "fp4_e2m1"}}, "cache of fp4_e2m1"),
        ({"config": {"use_bidirectional_attention": "vision"}}, "within images"),
    ],
)
def test_refusals_at_the_start(options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        Server("cpu", ForwardMode.DECODE, **options)
