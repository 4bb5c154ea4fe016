"""What the public modules say about names that they do and do not have."""

import importlib.metadata
import subprocess
import sys

import pytest

import treadle as td

MODULES = """
    amp autograd autograd.functional cuda distributions distributions.constraints func linalg nn
    distributions.transforms nn.functional nn.init nn.utils nn.utils.rnn optim optim.lr_scheduler
    optim.swa_utils fft signal signal.windows special testing utils utils.checkpoint utils.data
    onnx
"""


@pytest.mark.parametrize("path", MODULES.split())
def test_every_public_module_says_what_treadle_lacks(path):
    with pytest.raises(AttributeError, match=f"Treadle lacks 'other'.*treadle.{path}.other"):
        _ = importlib.import_module(f"treadle.{path}").other


def test_the_summary_writer_needs_no_import_of_its_own():
    pytest.importorskip("tensorboardX")
    program = "import treadle; treadle.utils.tensorboard.SummaryWriter"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_summary_writer_tells_its_folder(tmp_path):
    pytest.importorskip("tensorboardX")
    with td.utils.tensorboard.SummaryWriter(tmp_path / "run") as writer:
        writer.add_scalar("loss", td.ones(()), 0)
    assert writer.get_logdir() == str(tmp_path / "run")
    assert any((tmp_path / "run").glob("events.*"))


def test_the_version_is_that_of_the_installed_package():
    assert td.__version__ == importlib.metadata.version("treadle")
