"""The models of the examples, exported for one batch size and run at others."""

import pytest

import treadle as td
from tests.examples.conftest import example as example
from tests.onnx.support import export_and_check, operators


def rows(*shape):
    return [(td.randn(count, *shape),) for count in (2, 5, 1)]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("burgers", (2,)),
        ("digits", (64,)),
        ("fashion_cnn", (1, 28, 28)),
        ("fashion_mlp", (1, 28, 28)),
        ("tune", (64,)),
    ],
)
def test_a_feedforward_model(example, name, shape):
    export_and_check(example(name).build_model().eval(), *rows(*shape))


def test_the_velocity_of_flow_matching(example):
    model = example("flow_matching").Velocity()
    export_and_check(model, *((x, td.rand(len(x))) for (x,) in rows(2)))


def test_the_agent(example):
    agent = example("ppo").Agent()
    export_and_check(agent.actor, *rows(4))
    export_and_check(agent.value, *rows(4))


@pytest.mark.parametrize("adapted", [False, True])
def test_the_gpt_at_any_length_within_its_context(example, adapted):
    model = example("gpt").GPT(vocabulary=50, context=12, width=16, heads=4, layers=2)
    for weight in example("lora").adapt(model).values() if adapted else ():
        td.nn.init.normal_(weight)
    tokens = [(td.randint(50, shape),) for shape in [(2, 12), (5, 7), (1, 1)]]
    proto = export_and_check(model, *tokens, axes=("batch", "time"))
    assert operators(proto) >= {"Attention", "LayerNormalization", "Gelu"}
