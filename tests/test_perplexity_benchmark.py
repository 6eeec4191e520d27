import pytest
import torch

from benchmarks.perplexity import measure

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("window", [None, 9])
def test_bf16_gives_the_models_own_perplexity_and_fp8_departs_from_it(window):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": window}
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**sizes, **heads, initializer_range=0.15)).eval()
    windows = torch.randint(64, (2, 70))
    with torch.no_grad():
        own = float(model(windows, labels=windows).loss.exp())
    found = measure(model, windows)
    assert found["BF16"] == (pytest.approx(own, rel=0.005), 0)
    assert 1e-5 < found["int8=True"][1] < found["fp8=True"][1] < 0.1
