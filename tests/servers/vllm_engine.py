"""Serves a tiny model with a whole vLLM engine, and compares its log-probabilities with transformers' in float32."""

import sys
import tempfile

import torch
import transformers
import vllm

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 8, "max_position_embeddings": 2048, "initializer_range": 0.08}
LLAMA = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, head_dim=128)
MLA = {"num_key_value_heads": 8, "kv_lora_rank": 512, "q_lora_rank": 128, "first_k_dense_replace": 2}
MODELS = {
    "llama": (LLAMA, "auto", 0.05),
    "llama-fp8-cache": (LLAMA, "fp8", 0.2),
    "deepseek": (transformers.DeepseekV3Config(**SIZES, **MLA), "auto", 0.05),
}


def serve(folder, cache, prompts):
    """The longest prompt takes three chunks, beside the decoding of the others."""
    engine = vllm.LLM(
        folder,
        dtype="bfloat16",
        kv_cache_dtype=cache,
        skip_tokenizer_init=True,
        max_num_seqs=8,
        max_num_batched_tokens=640,
        kv_cache_memory_bytes=2**27,
        gpu_memory_utilization=0.02,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    (layers,) = engine.apply_model(lambda model: [each.impl for each in model.modules() if hasattr(each, "impl")])
    assert layers and all(type(each).__module__.startswith("fa3.") for each in layers)
    sampling = vllm.SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=8, detokenize=False)
    return [each.outputs[0] for each in engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling)]


def main(name):
    config, cache, tolerance = MODELS[name]
    torch.manual_seed(0)
    prompts = [torch.randint(512, (length,)).tolist() for length in (1, 17, 300, 1500, 64)]
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32
        )
        outputs = serve(folder, cache, prompts)
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.no_grad():
            exact = model(torch.tensor([prompt + list(output.token_ids)])).logits[0, len(prompt) - 1 :].log_softmax(1)
        gaps = [abs(top[id].logprob - exact[step, id]) for step, top in enumerate(output.logprobs) for id in top]
        print(name, len(prompt), f"{sum(gaps) / len(gaps):.4f}")
        assert len(gaps) >= 24 * 8 and sum(gaps) / len(gaps) < tolerance


if __name__ == "__main__":
    main(sys.argv[1])
