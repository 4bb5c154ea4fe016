"""More library models, of other families than those of the benchmark.

`python -m tests.bridge.other_models [NAME ...]` compares two steps of each with PyTorch's.
"""

import sys
import warnings

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers

import treadle as td
from benchmarks.bridge_models import Job
from tests.bridge.support import Twins, captured
from treadle.bridge import FallbackWarning

WORDS = 40
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": WORDS}


def tokens(length=8):
    return torch.randint(3, WORDS, (2, length))


def hugging_face(kind, batch, **settings):
    kind = getattr(transformers, kind)
    config = kind.config_class(**settings)
    for name in vars(config):  # whose masks would differ
        if any(word in name for word in ("drop", "mask_time_prob")) and getattr(config, name):
            setattr(config, name, 0.0)
    return Job(kind(config), lambda model, batch: model(**batch).loss, lambda: (batch(),))


def text():
    return {"input_ids": tokens(), "labels": tokens()}


def classifier(model, side):
    return Job(
        model,
        lambda model, x, y: F.cross_entropy(model(x), y),
        lambda: (torch.randn(4, 3, side, side), torch.randint(3, (4,))),
    )


MODELS = {
    "gpt2": lambda: hugging_face("GPT2LMHeadModel", text, **SIZES),
    "t5": lambda: hugging_face(
        "T5ForConditionalGeneration", text, **SIZES, d_ff=16, d_kv=8, decoder_start_token_id=0
    ),
    "deberta": lambda: hugging_face(
        "DebertaV2ForMaskedLM",
        text,
        **SIZES,
        intermediate_size=16,
        relative_attention=True,
        position_buckets=4,
        pos_att_type=["p2c", "c2p"],
    ),
    "mixtral": lambda: hugging_face(
        "MixtralForCausalLM", text, **SIZES, intermediate_size=16, num_key_value_heads=1
    ),
    "mamba": lambda: hugging_face(
        "MambaForCausalLM", text, hidden_size=8, num_hidden_layers=1, vocab_size=WORDS, state_size=4
    ),
    "whisper": lambda: hugging_face(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 80, 16), "labels": tokens()},
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "d_model"), 16),
        **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
        vocab_size=WORDS,
        max_source_positions=8,
    ),
    "wav2vec2": lambda: hugging_face(
        "Wav2Vec2ForCTC",
        lambda: {"input_values": torch.randn(2, 200), "labels": tokens(4)},
        **SIZES,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        intermediate_size=16,
        ctc_loss_reduction="mean",
    ),
    "segformer": lambda: hugging_face(
        "SegformerForSemanticSegmentation",
        lambda: {
            "pixel_values": torch.randn(2, 3, 16, 16),
            "labels": torch.randint(2, (2, 16, 16)),
        },
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 8],
        sr_ratios=[2, 1],
        decoder_hidden_size=8,
    ),
    "swin": lambda: classifier(
        timm.models.SwinTransformer(
            32, 4, 3, 3, "avg", 8, (2, 1), (2, 2), window_size=4, drop_path_rate=0
        ),
        32,
    ),
    "densenet": lambda: classifier(torchvision.models.DenseNet(4, (2, 1), 8, num_classes=3), 32),
}


def compare(name):
    """How many programs a step launches, and the warnings about it."""
    torch.manual_seed(0)
    job = MODELS[name]()
    twins = Twins(captured, job.model, job.loss)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with td.profiler.counters() as counts:
                twins.step(*job.batch())
    return counts.launches, [str(x.message) for x in caught if x.category is FallbackWarning]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or MODELS:
        launches, messages = compare(name)
        print(f"{name} agrees with PyTorch, in {launches} programs a step", *messages, sep="\n")
