"""What the public modules say about names that they do and do not have."""

import importlib
import subprocess
import sys

import pytest

MODULES = "amp autograd distributions func linalg nn nn.init optim.lr_scheduler utils utils.data"


@pytest.mark.parametrize("path", MODULES.split())
def test_every_public_module_says_what_treadle_lacks(path):
    with pytest.raises(AttributeError, match=f"Treadle lacks 'other'.*treadle.{path}.other"):
        _ = importlib.import_module(f"treadle.{path}").other


def test_the_summary_writer_needs_no_import_of_its_own():
    pytest.importorskip("tensorboardX")
    program = "import treadle; treadle.utils.tensorboard.SummaryWriter"
    subprocess.run([sys.executable, "-c", program], check=True)
