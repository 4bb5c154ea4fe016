"""Train a small GPT on the characters of a text, and let it write."""

import argparse
from pathlib import Path

import gpt

import treadle as td

CONTEXT, BATCH = 64, 16


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's manual")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--width", type=int, default=96)
    args = parser.parse_args(arguments)

    text = gpt.read_text(args.text)
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    training, validation = gpt.split([codes[character] for character in text], CONTEXT)

    td.manual_seed(0)
    model = gpt.GPT(len(alphabet), CONTEXT, args.width, heads=4, layers=args.layers)
    optimizer = td.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    schedule = td.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, args.steps, cycle_momentum=False)
    held_out = gpt.windows(validation, 128, CONTEXT)

    # Drawing the batch is a part of the compiled step.
    def loss_fn():
        return model.loss(gpt.windows(training, BATCH, CONTEXT))

    train = td.capture_step(loss_fn, optimizer, max_grad_norm=1.0)
    for step in range(1, args.steps + 1):
        loss = train().loss
        schedule.step()
        if step % 250 == 0 or step == args.steps:
            with td.no_grad():
                print(f"step {step:5}  loss {loss:.3f}  held-out loss {model.loss(held_out):.3f}")

    written = gpt.sample(model, validation[:16].tolist(), 400, CONTEXT)
    print("\n" + "".join(alphabet[code] for code in written))


if __name__ == "__main__":
    main()
