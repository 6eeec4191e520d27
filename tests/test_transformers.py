"""fa3.integrations.transformers against eager attention in float32, on small random models and a pretrained one."""

import copy

import pytest
import torch

import fa3
from fa3.integrations._pattern import Pattern
from support import BF16, error, offsets_of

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
    assert [type(mask) for mask in masks] == [Pattern, Pattern]


def test_dropout_is_refused_in_training_only():
    model, tokens = language_models("llama", "cpu", attention_dropout=0.1).ours, torch.ones(1, 4, dtype=torch.long)
    assert model(tokens).logits.isfinite().all()
    with pytest.raises(NotImplementedError, match=r"attention dropout is 0\.1, but fa3 accepts only 0"):
        model.train()(tokens)


def test_a_model_with_attention_of_its_own_is_refused():
    model = language_models("bloom", "cpu").ours
    with pytest.raises(NotImplementedError, match="BloomConfig does not use transformers' AttentionInterface"):
        model(torch.ones(1, 4, dtype=torch.long))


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
