"""fa3.integrations.transformers against eager attention in float32, on small random models and a pretrained one."""

import copy
from unittest import mock

import pytest
import torch

import fa3
from fa3._attention.run import FORWARD
from fa3.integrations._transformers.pattern import LazyMask
from support import BF16, ROOT, error, make_inputs, offsets_of, reference, run_python

transformers = pytest.importorskip("transformers")
fa3.integrations.transformers.register()

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    # All experts are used, so that rounding cannot change the choice.
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 2, "num_experts_per_tok": 2},
}
families = pytest.mark.parametrize("family", FAMILIES)


class Models:
    """One set of weights: with fa3, and with eager attention in BF16 and in float32."""

    def __init__(self, config, device, kind=transformers.AutoModelForCausalLM):
        experts = {"experts_implementation": "eager"} if hasattr(config, "num_local_experts") else {}
        self.ours, self.rounded, self.exact = (
            kind.from_config(copy.deepcopy(config), attn_implementation=name, dtype=dtype, **experts).to(device).eval()
            for name, dtype in (("fa3", BF16), ("eager", BF16), ("eager", torch.float32))
        )
        for name, weight in self.ours.named_parameters():
            if name.endswith("sinks"):
                weight.data.normal_(2.0)
        for model in (self.rounded, self.exact):
            model.load_state_dict(self.ours.state_dict())

    def check(self, run, run_eager=None):
        """The error may be half as much again as that of eager attention in BF16."""
        want = (run_eager or run)(self.exact).detach().double()
        bound = 1.5 * error((run_eager or run)(self.rounded).detach(), want)
        assert error(run(self.ours).detach(), want) < bound < 0.2


def language_models(family, device, **changes):
    return Models(transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes), device)


def padded(device, side, length=90):
    lengths = torch.tensor([[length], [length - 37], [5]], device=device)
    present = torch.arange(length, device=device) < (length if side is None else lengths)
    return torch.randint(2, 128, (3, length), device=device), present.expand(3, -1).flip(1 if side == "left" else ())


@families
@pytest.mark.parametrize("side", [None, "left", "right"])
@torch.no_grad()
def test_logits(device, family, side):
    tokens, present = padded(device, side)
    language_models(family, device).check(lambda model: model(tokens, attention_mask=present.long()).logits[present])


@families
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training(device, family, checkpointing):
    tokens, present = padded(device, "right")

    def gradients(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        model.train()(tokens, attention_mask=present, labels=tokens.where(present, -100)).loss.backward()
        found = (x.grad.flatten() for name, x in model.named_parameters() if "self_attn" in name and "bias" not in name)
        return torch.cat([x / x.norm() for x in found])

    language_models(family, device).check(gradients)


@families
@pytest.mark.parametrize("given", ["positions", "positions, with a cache", "offsets"])
def test_packed_sequences(device, family, given):
    lengths, tokens = [40, 1, 57], torch.randint(2, 128, (1, 98), device=device)
    options = {"position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None]}
    if given == "offsets":  # rotary embedding is relative, so these alone say it all
        offsets = offsets_of(lengths, device)
        options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 57, "max_length_k": 57}
    language_models(family, device).check(
        lambda model: model(tokens, use_cache="cache" in given, **options).logits,
        lambda model: torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1),
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "modernbert", "bert", "gpt2"])
@pytest.mark.parametrize(
    "route", ["plain", "padded", "padded in front", "checkpointed", "compiled", "layers compiled", "forward"]
)
def test_each_document_is_as_if_alone(device, family, route):
    lengths, tokens = [40, 1, 57], torch.randint(2, 128, (1, 98), device=device)
    if route == "forward" and family in ("modernbert", "bert", "gpt2"):
        pytest.skip("only a call of the model shows these families' positions")
    sizes = SIZES | FAMILIES.get(family, {}) | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 1}
    dropouts = ("attn_pdrop", "embd_pdrop", "resid_pdrop", "hidden_dropout_prob", "attention_probs_dropout_prob")
    config = transformers.AutoConfig.for_model(family, **sizes | {"hidden_size": 256} | dict.fromkeys(dropouts, 0.0))
    models = Models(config, device, transformers.AutoModel)
    options = {"position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None], "input_ids": tokens}
    first = 4 if route == "padded in front" else 0
    if "padded" in route:
        options = {name: torch.nn.functional.pad(x, (first, 7)) for name, x in options.items()}
        options["attention_mask"] = (options["input_ids"] != 0).long()
    layers = [x for x in models.ours.modules() if isinstance(x, transformers.GradientCheckpointingLayer)]
    torch.compiler.reset()
    if route == "checkpointed":
        models.ours.train().gradient_checkpointing_enable()
    for layer in layers * (route == "layers compiled"):
        layer.compile(fullgraph=True, backend="aot_eager")
    compiled = torch.compile(models.ours, fullgraph=True, backend="aot_eager")
    call, weights = {"compiled": compiled, "forward": models.ours.forward}.get(route, models.ours), torch.randn(98, 256)

    def with_gradient(model, states):
        (gradient,) = torch.autograd.grad(states, model.get_input_embeddings().weight, weights[None].to(states))
        return torch.cat([x.flatten() / x.norm() for x in (states, gradient)])

    models.check(
        lambda model: with_gradient(model, call(**options)[0][:, first : first + 98]),
        lambda model: with_gradient(model, torch.cat([model(part)[0] for part in tokens.split(lengths, 1)], 1)),
    )


@pytest.mark.parametrize(
    "positions",
    [[0] * 5 + list(range(1, 46)), [1] * 5 + list(range(2, 47)), list(range(9, 59)), [*range(30), *range(10, 30)]],
)
@torch.no_grad()
def test_positions_that_do_not_fall_to_their_least_are_one_sequence(device, positions):
    tokens = torch.randint(2, 128, (1, 50), device=device)
    options = {"position_ids": torch.tensor([positions], device=device), "attention_mask": torch.ones_like(tokens)}
    language_models("llama", device).check(lambda model: model(tokens, **options).logits)


@torch.no_grad()
def test_the_texts_offsets_do_not_reach_the_vision_tower(device):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**tower, image_size=32, patch_size=8, initializer_factor=4.0),
        text_config=transformers.LlamaConfig(**SIZES),
        image_token_index=2,
    )
    tokens, images, offsets = torch.randint(3, 128, (1, 50)), torch.randn(2, 3, 32, 32), offsets_of([20, 30], device)
    tokens[:, 2:18] = tokens[:, 25:41] = 2
    options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 30, "max_length_k": 30}

    def logits(model, tokens, images, **options):
        return model(tokens.to(device), pixel_values=images.to(device, model.dtype), **options).logits

    Models(config, device, transformers.AutoModelForImageTextToText).check(
        lambda model: logits(model, tokens, images, **options),
        lambda model: torch.cat(
            [logits(model, *x) for x in zip(tokens.split([20, 30], 1), images[:, None], strict=True)], 1
        ),
    )


@pytest.mark.parametrize(("family", "reason"), [("layoutlm", "makes its own mask"), ("bert", "cross attention")])
def test_packing_that_attention_cannot_follow_is_refused(family, reason):
    crossing = {"is_decoder": True, "add_cross_attention": True} if family == "bert" else {}
    model = Models(transformers.AutoConfig.for_model(family, **SIZES, **crossing), "cpu", transformers.AutoModel).ours
    encoded = {"encoder_hidden_states": torch.ones(1, 8, 128).to(BF16)} if crossing else {}
    model(torch.ones(1, 8).long(), position_ids=torch.arange(8)[None], **encoded)
    with pytest.raises(NotImplementedError, match=f"pack sequences, but .*{reason}"):
        model(torch.ones(1, 8).long(), position_ids=torch.arange(8)[None] % 5, **encoded)


@torch.inference_mode()
def test_positions_that_change_in_place(device):
    model, tokens = language_models("llama", device).ours, torch.randint(2, 128, (1, 50), device=device)
    positions = torch.arange(50, device=device)[None]
    model(tokens, position_ids=positions)
    positions %= 20
    assert torch.equal(*(model(tokens, position_ids=each).logits for each in (positions, positions.clone())))


@families
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("side", "length"), [(None, 10), ("left", 24), ("left", 45)])
def test_generate(device, family, cache, side, length):
    tokens, present = padded(device, side, length)
    present[1, -3:] = True
    forced = torch.randint(2, 128, (3, 20))

    def logits(model):
        return torch.stack(
            model.generate(
                tokens,
                attention_mask=present.long(),
                max_new_tokens=20,
                cache_implementation=cache,
                disable_compile=True,
                prefix_allowed_tokens_fn=lambda row, so_far: [int(forced[row, len(so_far) - length])],
                output_logits=True,
                return_dict_in_generate=True,
            ).logits
        )

    language_models(family, device).check(logits)


@families
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_prompt_in_two_parts(device, family, static):
    tokens, present = padded(device, "left")

    def second_part(model):
        cache = (
            transformers.StaticCache(model.config, 100) if static else transformers.DynamicCache(config=model.config)
        )
        model(tokens[:, :60], attention_mask=present[:, :60], past_key_values=cache)
        return model(tokens[:, 60:], attention_mask=present, past_key_values=cache).logits[present[:, 60:]]

    language_models(family, device).check(second_part)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_one_graph_under_torch_compile(device, family):
    tokens, present = padded(device, "left")
    models = language_models(family, device)
    torch.compiler.reset()
    models.ours = torch.compile(models.ours, fullgraph=True, backend="aot_eager")
    models.check(lambda model: model(tokens, attention_mask=present, use_cache=False).logits[present])


@pytest.mark.gpu
@pytest.mark.slow
def test_generate_compiles_its_static_steps():
    tokens, present = padded("cuda", "left", 45)
    model, options = language_models("llama", "cuda").ours, {"max_new_tokens": 4, "cache_implementation": "static"}
    options |= {"attention_mask": present.long(), "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda *_: [7]
    eager, compiled = (
        torch.stack(model.generate(tokens, disable_compile=off, **options).logits) for off in (True, False)
    )
    assert error(compiled, eager.double()) < 0.03


@torch.no_grad()
def test_a_vision_model(device):
    config = transformers.ViTConfig(
        hidden_size=144,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
        image_size=96,
        patch_size=8,
        initializer_range=0.08,
    )
    images = torch.randn(2, 3, 96, 96, device=device)
    Models(config, device, transformers.AutoModel).check(lambda model: model(images.to(model.dtype)).last_hidden_state)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@torch.no_grad()
def test_padded_encoders(device, family):
    sizes = {name: size for name, size in SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    config = transformers.AutoConfig.for_model(
        family, **sizes | {"num_attention_heads": 2}, local_attention=16, cls_token_id=1, sep_token_id=1
    )
    tokens, present = padded(device, "right")
    models = Models(config, device, transformers.AutoModel)
    models.check(lambda model: model(tokens, attention_mask=present.long()).last_hidden_state[present])


@torch.no_grad()
def test_a_callers_own_additive_mask(device):
    tokens, bias = padded(device, None)[0], torch.randn(3, 1, 90, 90, device=device).bfloat16()
    bias[..., 50:70] = torch.finfo(BF16).min
    language_models("llama", device).check(lambda model: model(tokens, attention_mask=bias.to(model.dtype)).logits)


@pytest.mark.parametrize(
    "options", [{"attention_mask": torch.arange(90)[None] > 3}, {"position_ids": torch.arange(90)[None] % 50}]
)
def test_no_mask_of_queries_by_keys_is_made(options):
    model, masks = language_models("gemma2", "cpu").ours, []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True)
    model(torch.ones(1, 90, dtype=torch.long), use_cache=False, **options)
    assert [(type(mask), mask.pattern.additive) for mask in masks] == [(LazyMask, None)] * 2
    assert all(mask.pattern.mask is None or mask.pattern.mask.numel() == 90 for mask in masks)


@pytest.mark.parametrize("options", [{"attention_mask": torch.arange(90)[None] > 3}, {}])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_model_that_computes_with_its_mask_gets_eagers(family, options):
    models, masks = language_models(family, "cpu"), []
    for model in (models.ours, models.rounded):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, __, named: masks.append(named["attention_mask"][:, :, 1:] + 1), with_kwargs=True
        )
        model(torch.ones(1, 90, dtype=torch.long), **options)
    assert torch.equal(*masks)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change", [lambda mask: mask[..., :40].zero_(), lambda mask: mask.zero_(), lambda mask: copy.deepcopy(mask).zero_()]
)
def test_a_mask_that_is_changed_in_place(device, change, mode):
    models, tokens = language_models("llama", device), padded(device, None)[0]

    def hook(layer, args, named):
        change(named["attention_mask"])

    for model in (models.ours, models.rounded, models.exact):
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    with mode():
        models.check(lambda model: model(tokens).logits)


@torch.no_grad()
def test_a_model_that_makes_no_mask_is_packed_by_its_layers_positions(device, monkeypatch):
    models, tokens = language_models("llama", device), padded(device, None)[0]
    want = torch.cat([models.exact(part).logits for part in tokens.split(50, 1)], 1)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", lambda **_: None)
    assert error(models.ours(tokens, position_ids=torch.arange(90, device=device)[None] % 50).logits, want) < 0.03


@pytest.mark.parametrize("packed", [False, True])
def test_dropout_acts_in_training_only(device, packed):
    model, tokens = language_models("llama", device, attention_dropout=0.5).ours, torch.arange(40, device=device)[None]
    options = {"position_ids": tokens % 20} if packed else {}
    assert torch.equal(*(model(tokens, **options).logits for _ in range(2)))
    first, second = (model.train()(tokens, labels=tokens, **options) for _ in range(2))
    first.loss.backward()
    assert not torch.equal(first.logits, second.logits) and all(x.grad.isfinite().all() for x in model.parameters())


@pytest.mark.parametrize("family", ["bloom", "deberta-v2", "gpt_neo", "git"])
def test_a_model_with_attention_of_its_own_is_refused(family):
    with pytest.raises(NotImplementedError, match="Config does not use transformers' AttentionInterface"):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family), attn_implementation="fa3")


def test_a_part_with_attention_of_its_own_is_named():
    tower = transformers.Swinv2Config(image_size=32, embed_dim=16, depths=[1], num_heads=[1])
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tower, transformers.BertConfig(**SIZES)
    )
    with pytest.warns(UserWarning, match="Swinv2Config does not use .* that part runs eager attention"):
        model = transformers.VisionEncoderDecoderModel._from_config(config, attn_implementation="fa3")
    assert [part.config._attn_implementation for part in (model.encoder, model.decoder)] == ["eager", "fa3"]


def test_layers_that_mix_packed_documents_are_named():
    model = language_models("lfm2", "cpu", layer_types=["conv", "full_attention"]).ours
    with pytest.warns(UserWarning, match="the model's conv layers may carry one into the next"):
        model(torch.ones(1, 8).long(), position_ids=torch.arange(8)[None] % 5)


def test_a_model_with_no_attention_says_so():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    with pytest.warns(UserWarning, match="no layer of ResNetModel uses AttentionInterface"):
        transformers.AutoModel.from_config(config, attn_implementation="fa3")(torch.ones(2, 3, 32, 32))


def attend(*inputs, module=None, **keywords):
    function = transformers.AttentionInterface()["fa3"]
    return function(module or torch.nn.Identity(), *(x.transpose(1, 2) for x in inputs), None, **keywords)[0]


@pytest.mark.parametrize("name", ["block_indices", "head_mask", "block_table", "alibi", "logit_cap"])
def test_an_unknown_keyword_is_refused_by_name(name):
    inputs = make_inputs("cpu", queries=8)
    attend(*inputs, **{name: None})
    with pytest.raises(NotImplementedError, match=f"Identity passes {name}, which fa3 lacks"):
        attend(*inputs, **{name: torch.ones(2)})


def test_a_step_of_decoding_does_not_look_for_packing():
    """That would wait for the GPU."""
    model, token = language_models("llama", "cpu").ours, torch.ones(2, 1, dtype=torch.long)
    with mock.patch("fa3.integrations._transformers.packing.packing_of_starts") as search:
        model(token, position_ids=token)
    assert not search.called


def test_a_callers_spare_keyword_is_not_attentions():
    model, tokens = language_models("llama", "cpu").ours, torch.ones(1, 4, dtype=torch.long)
    assert torch.equal(model(tokens, sample_weights=torch.ones(4)).logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["s_aux", "sinks", "learnable_sink"])
def test_sinks_by_any_name(device, name):
    inputs, sinks = make_inputs(device, queries=8), torch.randn(2, device=device) + 2
    want = reference(*inputs, True, sinks=sinks)[0]
    assert error(attend(*inputs, **{name: sinks}), want) < 0.005
    assert error(attend(*inputs, **{name: sinks.view(1, 2, 1, 1).expand(1, 2, 8, 1)}), want) < 0.005


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_decoder_that_is_told_to_see_all(device, compiled):
    models, tokens = language_models("llama", device, is_causal=False), padded(device, None)[0]
    torch.compiler.reset()
    models.ours = torch.compile(models.ours, fullgraph=True, backend="aot_eager", disable=not compiled)
    models.check(lambda model: model(tokens).logits)


def test_a_layer_on_its_own_keeps_its_causal_mask():
    layer, inputs = language_models("llama", "cpu").ours.model.layers[0].self_attn, make_inputs("cpu", queries=8)
    assert error(attend(*inputs, module=layer), reference(*inputs, True)[0]) < 0.005


@families
@pytest.mark.parametrize("cache", [False, True])
@torch.no_grad()
def test_generate_batch(device, family, cache):
    """Some prompts are longer than a step, and than the window."""
    models, prompts = language_models(family, device), [torch.randint(2, 128, (n,)).tolist() for n in (40, 3, 70, 25)]
    if cache and "paged|sdpa" in transformers.AttentionInterface():  # the name that older releases use
        models.ours.set_attn_implementation("paged|fa3")
    batching = transformers.ContinuousBatchingConfig(max_batch_tokens=32, num_blocks=64, allow_block_sharing=cache)
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    with mock.patch.object(FORWARD, "execute", wraps=FORWARD.execute) as calls:
        results = models.ours.generate_batch(prompts, generation, batching, progress_bar=False).values()
    assert calls.call_count > 12 and sorted(result.prompt_ids for result in results) == sorted(prompts)
    for result in results:  # rounding may change which token is best, but not by much
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        logits = models.exact(tokens).logits[0, -7:-1]
        assert len(result.generated_tokens) == 6
        assert (logits.amax(1) - logits.gather(1, tokens[:, -6:].T)[:, 0] < 0.1 * logits.std()).all()


@pytest.mark.slow
def test_a_pretrained_model_on_the_cpu():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="fa3", dtype=BF16)
    except OSError as reason:
        pytest.skip(f"cannot download {name}: {reason}")
    prompts = tokenizer(
        ["The capital of France is", "One, two, three, four, five, six,"], padding=True, return_tensors="pt"
    )
    texts = tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=3, do_sample=False))
    assert "Paris" in texts[0] and "seven" in texts[1]
    present = prompts.attention_mask.bool()
    with torch.no_grad():
        ours = model(**prompts).logits[present]
        model.set_attn_implementation("eager")
        rounded, exact = model(**prompts).logits[present], model.float()(**prompts).logits[present].double()
    assert error(ours, exact) < 1.5 * error(rounded, exact)


def test_t5_learns_its_position_biases(device):
    config = transformers.T5Config(
        vocab_size=128, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    tokens, present = padded(device, "right")

    def gradients(model):
        model(tokens, attention_mask=present, labels=tokens[:, :70].contiguous()).loss.backward()
        return torch.cat([x.grad.flatten() for name, x in model.named_parameters() if "attention_bias" in name])

    Models(config, device, transformers.AutoModelForSeq2SeqLM).check(gradients)


@pytest.mark.slow
def test_the_t5_example(device):
    printed = run_python(ROOT / "examples" / "train_t5.py", "--device", device, "--steps", 20, "--batch", 8)[0]
    (first, last, moved), eager = ([float(each) for each in line.split()[1:]] for line in printed.splitlines()[1:])
    assert last < first and last == pytest.approx(eager[1], rel=0.05) and moved == pytest.approx(eager[2], rel=0.5)


_DEEPSEEK = {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 64, "kv_lora_rank": 512}
REAL_HEAD_DIMS = {
    "gemma4_text": {
        "head_dim": 256,
        "global_head_dim": 512,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 128,
    },
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_topk": 20},
}


@pytest.mark.parametrize("family", REAL_HEAD_DIMS)
@torch.no_grad()
def test_models_with_their_real_head_dims(device, family):
    models, (tokens, present) = language_models(family, device, **REAL_HEAD_DIMS[family]), padded(device, "left")
    with mock.patch.object(FORWARD, "execute", wraps=FORWARD.execute) as calls:
        models.check(lambda model: model(tokens, attention_mask=present.long()).logits[present])
    assert max(each.args[0].q.shape[-1] for each in calls.call_args_list) == (512 if "gemma" in family else 192)
