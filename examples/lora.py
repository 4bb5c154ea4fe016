"""Fine-tune distilgpt2 on a text with low-rank adapters (LoRA), from its published weights."""

import argparse
from pathlib import Path

import gpt
from transformers import AutoTokenizer

import treadle as td
from treadle import nn

MODEL = "distilbert/distilgpt2"
CONTEXT = 32


class Adapted(nn.Module):
    """`frozen(x) + scale * up(down(x))`, which starts out equal to `frozen`."""

    def __init__(self, frozen, rank=8, scale=2.0):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        self.scale = scale
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + self.scale * self.up(self.down(x))


def adapt(model):
    """Freeze `model` and put an adapter on each attention. Gives the new parameters by name."""
    model.requires_grad_(False)
    for block in model.h:
        block.attn.c_attn = Adapted(block.attn.c_attn)
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's manual")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--prompt", default="A class is")
    parser.add_argument("--length", type=int, default=24, help="tokens in each sample")
    parser.add_argument("--out", type=Path, default="lora.safetensors", help="for the adapters")
    args = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(gpt.read_text(args.text).split())
    training, validation = gpt.split(tokenizer.encode(text, verbose=False), CONTEXT)

    td.manual_seed(0)
    model = gpt.pretrained(MODEL)
    adapters = adapt(model)
    held_out = gpt.windows(validation, 16, CONTEXT)

    @td.no_grad()
    def report(when):
        print(f"{when}: held-out loss {model.loss(held_out):.3f}")
        written = gpt.sample(model, tokenizer.encode(args.prompt), args.length, CONTEXT)
        print(f"  {tokenizer.decode(written)!r}", flush=True)

    report("before")
    optimizer = td.optim.AdamW(adapters.values(), lr=1e-3)
    train = td.capture_step(model.loss, optimizer, max_grad_norm=1.0)
    for _ in range(args.steps):
        train(gpt.windows(training, 4, CONTEXT))
    report("after")

    td.save(adapters, args.out)
    print(f"{sum(p.numel() for p in adapters.values()):,} trained weights are in {args.out}")


if __name__ == "__main__":
    main()
