"""Short forms of the larger examples run and learn."""

import re

import pytest

import treadle as td
from tests.test_examples import example, folder  # noqa: F401 (fixtures)

PNG = b"\x89PNG"


@pytest.fixture
def run(request, capsys, monkeypatch, tmp_path):
    """Call an example in an empty folder, and give what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        request.getfixturevalue("example")(name).main([str(x) for x in arguments])
        return capsys.readouterr().out

    return run


def figures(label, output):
    return [float(x) for x in re.findall(rf"{label} ([-+.e\d]+)", output)]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("warp and weft, shuttle and treadle. " * 100)
    return path


def test_the_cnn_learns(run, request):
    output = run("fashion_cnn", request.getfixturevalue("folder"), "--epochs", 8)
    assert figures("test accuracy", output)[0] > 0.9


def test_the_gpt_learns_to_write_its_text(run, text):
    output = run("char_gpt", text, "--steps", 200, "--layers", 1, "--width", 32)
    assert figures("held-out loss", output)[0] < 0.2
    assert "\nwarp and weft, shuttle and treadle. " in output


def test_a_text_that_is_too_short_is_explained(run, text):
    text.write_text("warp")
    with pytest.raises(SystemExit, match="tokens, but got 4"):
        run("char_gpt", text)


@pytest.mark.filterwarnings("error")
def test_lbfgs_improves_on_adam_for_burgers_equation(run, tmp_path):
    adam, lbfgs = figures("relative error", run("burgers", "--adam", 200, "--lbfgs", 150))
    assert lbfgs < min(adam / 2, 0.1)
    assert (tmp_path / "burgers.png").read_bytes().startswith(PNG)


def test_ppo_learns_to_balance(run, tmp_path):
    # Random play gets about 22.
    assert figures("episodes", run("ppo", "--rounds", 15))[-1] > 70
    assert (tmp_path / "ppo.png").read_bytes().startswith(PNG)


def test_lora_lowers_the_loss_and_saves_only_the_adapters(run, text, tmp_path):
    before, after = figures("held-out loss", run("lora", text, "--steps", 4, "--length", 1))
    assert after < before - 0.05
    adapters = td.load(tmp_path / "lora.safetensors")
    assert {key.split(".")[-2] for key in adapters} == {"down", "up"}
    assert all(weight.any() for weight in adapters.values())
