"""`treadle run`, with and without `--as-torch`, as a user's shell would call it."""

import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run(tmp_path):
    """Write `files` into a folder, and call the command from its parent."""
    (tmp_path / "project").mkdir()

    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / "project" / f"{name}.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "treadle", "run", *arguments]
        environment = os.environ | {"COLUMNS": "200"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )

    return run


def test_a_script_gets_its_arguments_and_gives_its_exit_status(run):
    source = """
        import importlib.util, sys
        torch = importlib.util.find_spec("torch")
        print(__name__, sys.argv, "treadle/cli" in torch.origin)
        sys.exit(3)
    """
    result = run("project/main.py", "--help", "--as-torch", "--", "-n", "a b", main=source)
    arguments = [os.path.join("project", "main.py"), "--help", "--as-torch", "--", "-n", "a b"]
    assert (result.returncode, result.stdout) == (3, f"__main__ {arguments} False\n")


def test_a_missing_script_is_named(run):
    result = run("--as-torch", "nothing.py")
    assert result.returncode == 2
    assert "nothing.py" in result.stderr


def test_torch_is_treadle_in_imported_files_and_in_spawned_workers(run):
    helper = """
        from torch.nn.modules.linear import Linear

        def where():
            return Linear.__module__
    """
    main = """
        import helper
        import torch.multiprocessing as mp

        if __name__ == "__main__":
            with mp.get_context("spawn").Pool(1) as pool:
                print(helper.where(), pool.apply(helper.where))
    """
    result = run("--as-torch", "project/main.py", main=main, helper=helper)
    assert result.stdout == "treadle.nn.linear treadle.nn.linear\n", result.stderr


def test_a_script_with_the_usual_preamble_trains_compiled_and_resumes(run, tmp_path):
    main = """
        import torch
        import torch.backends.cudnn as cudnn
        import torch.nn.functional as F
        from torch import nn
        from torch.autograd import Variable
        from torch.distributed import init_process_group
        from torch.distributions.normal import Normal
        from torch.distributions.utils import broadcast_all
        from torch.distributions.von_mises import VonMises
        from torch.nn.parallel import DistributedDataParallel
        from torch.utils.data.dataloader import DataLoader
        from torch.utils.tensorboard import SummaryWriter

        import treadle

        cudnn.deterministic = torch.backends.cuda.matmul.allow_tf32 = True
        torch.set_float32_matmul_precision("high")
        assert treadle.get_float32_matmul_precision() == "high"
        torch.manual_seed(0)
        torch.cuda.manual_seed_all(0)
        assert not torch.backends.mps.is_available() and torch.__version__ >= "2"
        device = torch.accelerator.current_accelerator() or torch.device("cpu")

        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x * torch.linalg.norm(torch.ones(1, device=x.device)))

        model = nn.DataParallel(Net(2, 1)).to(device)
        model.compile()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        scaler = torch.cuda.amp.GradScaler(enabled=False)
        x = Variable(Normal(0.0, 1.0).sample((32, 2))).to(device)
        assert isinstance(x, Variable) and not x.is_xpu
        with SummaryWriter("logs") as writer:
            for step in range(40):
                optimizer.zero_grad()
                with treadle.profiler.counters() as counts:
                    output = model(x)
                loss = F.mse_loss(output, x.sum(1, keepdim=True))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                writer.add_scalar("train/loss", loss, step)
        torch.save(model.state_dict(), "model.pt")
        print(f"{loss:.3f}", counts.launches, model.load_state_dict(torch.load("model.pt")))
        print(*model.state_dict())
    """
    result = run("--as-torch", "project/main.py", main=main)
    assert result.stderr == ""
    assert result.stdout == "0.000 1 <All keys matched successfully>\nmodule.weight module.bias\n"
    (events,) = (tmp_path / "logs").iterdir()
    assert events.read_bytes().count(b"train/loss") == 40


def test_what_treadle_lacks_is_said(run):
    main = """
        import torch

        lines = "import torch.export", "torch.nn.Other", "torch.distributed.init_process_group()"
        for line in lines:
            try:
                exec(line)
            except Exception as error:
                print(type(error).__name__, error)
    """
    assert run("--as-torch", "project/main.py", main=main).stdout.splitlines() == [
        "ModuleNotFoundError Treadle lacks the module torch.export.",
        "AttributeError Treadle lacks 'Other': there is no torch.nn.Other.",
        "NotImplementedError Treadle lacks torch.distributed.init_process_group.",
    ]
