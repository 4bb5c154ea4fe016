"""A short form of each example runs and learns."""

import re
from pathlib import Path

import pytest

import treadle as td

PNG = b"\x89PNG"


def figures(label, output):
    return [float(x) for x in re.findall(rf"{label} ([-+.e\d]+)", output)]


def test_the_demo_learns_the_digits_both_ways(example, monkeypatch, capsys):
    digits = example("digits")
    monkeypatch.setattr(digits, "EPOCHS", 6)
    digits.main()
    eager, captured = map(float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out))
    assert eager > 90
    assert captured == pytest.approx(eager, abs=1)


def test_the_fashion_mlp_learns_from_plain_and_gzipped_files(run, folder):
    assert run("fashion_mlp", folder, "--epochs", 12).endswith("test accuracy 1.0000\n")


def test_the_cnn_learns(run, folder):
    output = run("fashion_cnn", folder, "--epochs", 8)
    assert figures("test accuracy", output)[0] > 0.9


def test_the_gpt_learns_to_write_its_text(run, text):
    output = run("char_gpt", text, "--steps", 200, "--layers", 1, "--width", 32)
    assert figures("held-out loss", output)[0] < 0.2
    assert "\nwarp and weft, shuttle and treadle. " in output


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


def test_fine_tune_lowers_the_loss_and_saves_a_model_that_transformers_loads(run, text, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("small")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("small")
    output = run("fine_tune", text, "--model", "small", "--steps", 6, "--lr", 0.03, "--length", 1)
    before, after = figures("held-out loss", output)
    assert after < before - 0.5
    old, new = map(transformers.AutoModelForCausalLM.from_pretrained, ("small", "fine-tuned"))
    assert not old.lm_head.weight.equal(new.lm_head.weight)


def test_flow_matching_learns_the_circle_both_ways(run, tmp_path):
    output = run("flow_matching", "--steps", 600, "--seeds", 1, "--plot", "plot.png")
    true, plain, cdc = figures("distance", output)
    assert true == 0
    assert max(plain, cdc) < 0.15  # Gaussian noise lies at 0.55
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


def test_tuning_finds_a_rate_between_the_extremes_and_exports_its_model(run):
    output = run("tune", "--epochs", 3)
    losses = figures("validation loss", output)
    assert min(losses) < min(losses[0], losses[-1]) / 3
    assert figures("digits.onnx: test accuracy", output)[0] > 0.9


def test_every_script_has_a_short_form_here_and_a_row_in_the_readme():
    here, root = Path(__file__).read_text(), Path(__file__).parents[2]
    for path in (root / "examples").glob("*.py"):
        if "__main__" in path.read_text():
            assert f'("{path.stem}"' in here
            assert f"examples/{path.name}" in (root / "README.md").read_text()
