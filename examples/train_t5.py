"""Trains a small T5 to reverse sequences, with dropout and learned position biases: on fa3, and on eager attention."""

import argparse
import statistics

import torch
import transformers

import fa3

VOCABULARY = 32


def train(attention: str, options: argparse.Namespace) -> tuple[list[float], float]:
    """The losses, and how far the encoder's position biases have moved."""
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention)
    model, losses = model.to(options.device).train(), []
    biases = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    start, optimizer = biases.detach().clone(), torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0)
    for tokens in torch.randint(1, VOCABULARY, (options.steps, options.batch, options.length)).to(options.device):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens.flip(1)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, float((biases.detach() - start).abs().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in (("steps", 200), ("batch", 32), ("length", 16)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    fa3.integrations.transformers.register()
    print("attention  first loss  last losses  biases moved by")
    for attention in ("fa3", "eager"):
        losses, moved = train(attention, options)
        print(f"{attention:9} {losses[0]:11.3f} {statistics.mean(losses[-10:]):12.3f} {moved:16.4f}")


if __name__ == "__main__":
    main()
