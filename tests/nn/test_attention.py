"""Attention and the Transformer."""

import functools

import numpy as np
import pytest
import torch

import treadle as td
import treadle.nn.functional as F
from tests.nn.twins import assert_calls_agree, randn, to_treadle, twins
from tests.ops.harness import assert_same
from treadle import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PADDING = torch.tensor([[False, False, False, True], [False, False, True, True]])
CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)
OWN = (randn(3, 2, 8),) * 3
ACROSS = randn(3, 2, 8), randn(4, 2, 8), randn(4, 2, 8) * 2


@pytest.mark.parametrize(
    ("options", "inputs", "call"),
    [
        ({}, OWN, {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False}),
        ({"bias": False}, ACROSS, {"key_padding_mask": PADDING, "average_attn_weights": False}),
        (
            {"batch_first": True, "kdim": 5, "vdim": 6},
            (randn(2, 3, 8), randn(2, 4, 5), randn(2, 4, 6)),
            {"attn_mask": randn(4, 3, 4).detach(), "key_padding_mask": PADDING},
        ),
        ({"add_bias_kv": True, "add_zero_attn": True}, OWN, {"attn_mask": CAUSAL}),
        ({}, (randn(4, 8),) * 3, {"key_padding_mask": PADDING[0]}),
    ],
)
def test_multihead_attention_matches_pytorch(options, inputs, call):
    assert_calls_agree(*twins(lambda nn: nn.MultiheadAttention(8, 2, **options)), *inputs, **call)


def test_transformer_matches_pytorch():
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    pair = twins(lambda nn: nn.Transformer(8, 2, 2, 1, 6, dropout=0))
    assert_calls_agree(*pair, randn(4, 2, 8), randn(3, 2, 8), tgt_mask=CAUSAL, **masks)


def test_a_pre_norm_encoder_layer_matches_pytorch():
    options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
    pair = twins(lambda nn: nn.TransformerEncoderLayer(8, 2, 6, bias=False, **options))
    mask = torch.nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)
    assert_same([nn.Transformer.generate_square_subsequent_mask(3, dtype=td.float64)], [mask])
    assert_calls_agree(*pair, randn(2, 3, 8), src_mask=mask)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_fully_masked_row_has_zero_weights_and_finite_gradients(need_weights):
    attention, x = nn.MultiheadAttention(4, 2), td.randn(3, 2, 4, requires_grad=True)
    padding = td.tensor([[True] * 3, [False] * 3])
    out, weights = attention(x, x, x, padding, need_weights)
    out.sum().backward()
    assert not out[:, 0].any()
    assert weights is None or not weights[0].any()
    assert all(t.grad.isfinite().all() for t in (x, *attention.parameters()))


def test_a_row_under_a_large_finite_mask_keeps_weights_that_add_up_to_one():
    query, value = td.ones(1, 2), td.ones(4, 1, requires_grad=True)
    F.scaled_dot_product_attention(query, td.ones(4, 2), value, td.full((4,), -1e9)).backward()
    assert value.grad.flatten().tolist() == pytest.approx([0.25] * 4)


def test_the_rule_for_attention_with_dropout_is_that_of_the_composition():
    inputs = to_treadle([randn(2, 3, 4), randn(2, 5, 4), randn(2, 5, 3)])

    def derivatives(function):
        td.manual_seed(0)
        out = function(*inputs)
        first = td.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        return [out, *first, *td.autograd.grad(sum(x.sin().sum() for x in first), inputs)]

    assert_same(
        derivatives(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.4)),
        derivatives(lambda q, k, v: F.dropout((q @ k.mT / 2).softmax(-1), 0.4) @ v),
    )


def test_masks_and_inputs_that_do_not_fit_are_named():
    attention, x = nn.MultiheadAttention(4, 2), td.zeros(3, 2, 4)
    with pytest.raises(RuntimeError, match=r"key_padding_mask of shape \[2, 3\], but got \[3, 2\]"):
        attention(x, x, x, key_padding_mask=td.zeros(3, 2))
    with pytest.raises(RuntimeError, match=r"the key \[3, 1, 4\]"):
        attention(x, x[:, :1], x[:, :1])


@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (300, 170), (270, 333)])
@pytest.mark.parametrize("captured", [False, True])
def test_long_causal_attention_matches_pytorch(queries, keys, captured):
    def run(lib, q, k, v, grad):
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        out = lib.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out, *lib.autograd.grad(out, (q, k, v), grad)

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, n, 8)) for n in (queries, keys, keys, queries)]
    ours = functools.partial(run, td)
    found = (td.capture(ours) if captured else ours)(*map(td.tensor, arrays))
    for got, want in zip(found, run(torch, *map(torch.tensor, arrays)), strict=True):
        np.testing.assert_allclose(got.detach(), want.detach(), atol=1e-12)


def test_bands_drop_the_same_weights_as_the_whole():
    x = td.randn(2, 140, 8, dtype=td.float64, requires_grad=True)

    def run(x, **causality):
        out = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, **causality)
        return td.cat([out, *td.autograd.grad(out.square().sum(), x)]).detach()

    td.manual_seed(1)
    whole = run(x, attn_mask=td.ones(140, 140).tril().bool())
    td.manual_seed(1)
    td.testing.assert_close(td.capture(lambda: run(x, is_causal=True))(), whole)
