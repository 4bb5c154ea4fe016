"""The architecture of GPT-2, and what the examples that train it share."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download

import treadle as td
import treadle.nn.functional as F
from treadle import nn


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential()
        self.mlp.add_module("c_fc", nn.Linear(width, 4 * width))
        self.mlp.add_module("gelu", nn.GELU(approximate="tanh"))
        self.mlp.add_module("c_proj", nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """Tokens (batch, time) to logits (batch, time, vocabulary). Parts have GPT-2's names."""

    def __init__(self, vocabulary, context, width, heads, layers):
        super().__init__()
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(context, width)
        self.h = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return F.linear(self.ln_f(self.h(x)), self.wte.weight)

    def loss(self, windows):
        """The cross entropy of each token but the first, given those before it."""
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def pretrained(name):
    """A GPT-2 of the Hugging Face hub, such as "distilbert/distilgpt2"."""
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    model = GPT(*(config[k] for k in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")))
    weights = {}
    for key, tensor in td.load(hf_hub_download(name, "model.safetensors")).items():
        # The file also holds the causal masks, and its linear layers are (inputs, outputs).
        if not key.endswith(".attn.bias"):
            weights[key.removeprefix("transformer.")] = tensor.t() if ".c_" in key else tensor
    model.load_state_dict(weights)
    return model


def read_text(path):
    """The text in a file or, without one, the reference manual that comes with Python."""
    try:
        return path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except UnicodeDecodeError as error:
        raise SystemExit(f"error: {path} is not UTF-8 text, at byte {error.start}.") from None
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}.") from None


def split(tokens, context):
    """The first nine tenths of the tokens, for training, and the rest."""
    if len(tokens) < 10 * (context + 2):
        raise SystemExit(f"error: expected {10 * (context + 2)} tokens, but got {len(tokens)}.")
    return td.tensor(tokens).split(len(tokens) * 9 // 10)


def windows(tokens, count, context):
    """`count` random runs of `context + 1` tokens."""
    return tokens[td.randint(len(tokens) - context, (count, 1)) + td.arange(context + 1)]


@td.no_grad()
def sample(model, prompt, count, context, temperature=0.8):
    """The list `prompt`, continued by `count` tokens."""

    @td.capture
    def draw(window, position):
        return td.multinomial((model(window[None])[0, position] / temperature).softmax(-1), 1)

    tokens = list(prompt)
    for _ in range(count):
        # Padding cannot reach earlier positions, and keeps the shape: there is one recording.
        recent = tokens[-context:]
        window = td.tensor(recent + [0] * (context - len(recent)))
        tokens.append(draw(window, td.tensor([len(recent) - 1])).item())
    return tokens
