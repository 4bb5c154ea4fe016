"""Published weights give PyTorch's logits. The oracle is the same source, run on PyTorch."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_image
from transformers import AutoTokenizer

import treadle as td
from tests.models import resnet

GPT2, RESNET = "distilbert/distilgpt2", "timm/resnet18.a1_in1k"


@pytest.fixture
def gpt(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(torch, "load", safetensors.torch.load_file)
    return importlib.import_module("gpt")


def on_pytorch(module):
    names = {}
    exec(Path(module.__file__).read_text().replace("treadle", "torch"), names)
    return SimpleNamespace(**names)


def agreed_logits(ours, theirs, array):
    with torch.no_grad(), td.no_grad():
        expected = theirs.eval()(torch.tensor(array)).numpy()
        for call in (ours.eval(), td.capture(ours)):
            np.testing.assert_allclose(call(td.tensor(array)).numpy(), expected, rtol=0, atol=1e-3)
    return expected


def photograph():
    """scikit-learn's picture of a dahlia, as a normalised batch of shape [1, 3, 214, 214]."""
    pixels = load_sample_image("flower.jpg")[::2, 106:534:2] / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def test_distilgpt2(gpt):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokens = np.array([tokenizer.encode("He was the first president of the United")])
    logits = agreed_logits(gpt.pretrained(GPT2), on_pytorch(gpt).pretrained(GPT2), tokens)
    assert tokenizer.decode([logits[0, -1].argmax()]) == " States"


def test_resnet18():
    path = hf_hub_download(RESNET, "model.safetensors")
    ours, theirs = resnet.ResNet18(), on_pytorch(resnet).ResNet18()
    ours.load_state_dict(td.load(path))
    theirs.load_state_dict(safetensors.torch.load_file(path))
    daisy = 985
    assert daisy in agreed_logits(ours, theirs, photograph())[0].argsort()[-5:]
