"""Transforms and constraints against PyTorch's."""

from functools import partial

import pytest
import torch

import treadle as td
from tests.distributions.test_distributions import Kit, assert_same


def to(kind, make):
    return lambda k: getattr(k.d, kind)(make(k.d.constraints, k))


#: Each takes real numbers of the shape [2, 3, 3].
TRANSFORMS = {
    **{
        name: lambda k, name=name: getattr(k.d, f"{name}Transform")()
        for name in [
            "Abs",
            "Softplus",
            "Softmax",
            "StickBreaking",
            "LowerCholesky",
            "PositiveDefinite",
            "CorrCholesky",
        ]
    },
    "power": lambda k: k.d.ComposeTransform([k.d.ExpTransform(), k.d.PowerTransform(k.real(3))]),
    "cdf": lambda k: k.d.CumulativeDistributionTransform(k.d.Laplace(k.real(3), 2.0)),
    "independent": lambda k: k.d.IndependentTransform(k.d.StickBreakingTransform(), 1),
    "reshape": lambda k: k.d.ReshapeTransform((3, 3), (9,)),
    "cat": lambda k: k.d.CatTransform([k.d.ExpTransform(), k.d.TanhTransform()], -1, [2, 1]),
    "stack": lambda k: k.d.StackTransform([k.d.ExpTransform(), k.d.SigmoidTransform()]),
    "above": to("biject_to", lambda c, k: c.greater_than_eq(k.real(3))),
    "below": to("biject_to", lambda c, k: c.independent(c.less_than(2.0), 2)),
    "between": to("biject_to", lambda c, k: c.half_open_interval(-1.0, k.positive(3))),
    "pieces": to("transform_to", lambda c, k: c.cat([c.real, c.positive, c.unit_interval], 1)),
    "simplex": to("transform_to", lambda c, k: c.simplex),
}


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_matches_pytorch_and_lands_in_its_codomain(make):
    def outcomes(k):
        t, x = make(k), k.real(2, 3, 3)
        assert t.codomain.check(y := t(x)).all()
        assert (tuple(t.forward_shape(x.shape)), tuple(t.inverse_shape(y.shape))) == (
            y.shape,
            x.shape,
        )
        questions = partial(t, x), lambda: t.inv(t(x)), lambda: t.log_abs_det_jacobian(x, t(x))
        return (t.bijective, t.domain.event_dim, t.codomain.event_dim), map(k.outcome, questions)

    (traits, ours), (expected, theirs) = outcomes(Kit(td)), outcomes(Kit(torch))
    assert traits == expected
    for pair in zip(ours, theirs, ("forward", "inverse", "jacobian"), strict=True):
        assert_same(*pair)


def test_constraints_accept_what_those_of_pytorch_do():
    matrices = [
        [[1, 0], [0, 1]],
        [[1, 0], [0.6, 0.8]],
        [[2, 1], [1, 2]],
        [[0, 0], [0, 3]],
        [[-1, 2], [2, 0.5]],
    ]
    for name in torch.distributions.constraints.__all__:
        ours, theirs = (getattr(lib.distributions.constraints, name) for lib in (td, torch))
        if isinstance(theirs, torch.distributions.constraints.Constraint) and name != "dependent":
            expected = [theirs.check(torch.tensor(x).float()).tolist() for x in matrices]
            assert ours.check(td.tensor(matrices)).tolist() == expected, name
            assert (ours.event_dim, ours.is_discrete) == (theirs.event_dim, theirs.is_discrete), (
                name
            )


def test_every_name_of_pytorch_exists():
    for part in "", ".transforms", ".utils":
        ours, theirs = (eval(f"lib.distributions{part}", {"lib": lib}) for lib in (td, torch))
        assert [name for name in theirs.__all__ if not hasattr(ours, name)] == []
