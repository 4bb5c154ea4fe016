"""A quick sample of PyTorch's OpInfo table. `python -m tests.ops.opinfo` runs all of it."""

import pytest

from tests.ops import opinfo

PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_operators_give_what_pytorch_gives(part):
    """One sample of each operator, which for every tenth is captured too."""
    failures = []
    for i, (name, op) in enumerate(list(opinfo.operators().items())[part::PARTS]):
        verdict, example = opinfo.check(op, samples=1, captured=int(i % 10 == 0))
        if verdict not in ("pass", "untested") and name not in opinfo.LEFT_OUT:
            failures.append(f"{name}: {verdict}: {example}")
    assert not failures, "\n".join(failures)


def test_few_operators_are_left_out():
    assert opinfo.LEFT_OUT.keys() <= opinfo.operators().keys()
    assert len(opinfo.LEFT_OUT) <= 0.05 * len(opinfo.operators())
