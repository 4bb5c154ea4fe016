"""A quick sample of PyTorch's ModuleInfo table. `python -m tests.nn.moduleinfo` runs all of it."""

from tests.nn import moduleinfo
from tests.ops import opinfo


def test_modules_give_what_pytorch_gives():
    """One sample of each module, which for every fifth is captured too."""
    failures = []
    for i, (name, layer) in enumerate(moduleinfo.modules().items()):
        verdict, example = opinfo.check(layer, 1, int(i % 5 == 0), run=moduleinfo.check_sample)
        if verdict == "wrong" or (verdict != "pass" and name not in moduleinfo.LEFT_OUT):
            failures.append(f"{name}: {verdict}: {example}")
    assert not failures, "\n".join(failures)
