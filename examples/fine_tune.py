"""Fine-tune a Hugging Face language model on a text, and save it with `save_pretrained`.

The model, the optimizer and the scheduler are PyTorch's. One line is Treadle's.
"""

import argparse
from pathlib import Path

import gpt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle as td

CONTEXT = 32


def windows(tokens, count):
    """`count` random runs of tokens."""
    return tokens[torch.randint(len(tokens) - CONTEXT, (count, 1)) + torch.arange(CONTEXT)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--prompt", default="A class is")
    parser.add_argument("--length", type=int, default=24, help="tokens in each sample")
    parser.add_argument("--out", type=Path, default="fine-tuned", help="a folder for the model")
    args = parser.parse_args(arguments)
    if args.out.is_file():  # save_pretrained would only log that, after the training
        parser.error(f"--out has to be a folder, but {args.out} is a file")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer.encode(" ".join(gpt.read_text(args.text).split()), verbose=False)
    training, validation = map(torch.from_dlpack, gpt.split(tokens, CONTEXT))

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    held_out = windows(validation, 8)

    def loss_fn(ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    @torch.no_grad()
    def report(when):
        model.eval()
        print(f"{when}: held-out loss {loss_fn(held_out):.3f}")
        prompt = tokenizer(args.prompt, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=args.length, do_sample=True)
        print(f"  {tokenizer.decode(written[0])!r}", flush=True)
        model.train()

    report("before")
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    train = td.capture_step(loss_fn, optimizer, max_grad_norm=1.0)
    for _ in range(args.steps):
        train(windows(training, 4))
        scheduler.step()
    report("after")

    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    print(f"The model is in {args.out}")


if __name__ == "__main__":
    main()
