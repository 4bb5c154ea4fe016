"""What a released version wrote opens whole, and training goes on from it as it would have."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle as td
from tests.fabric.support import MPIEXEC, run
from tests.released import programs
from tests.released.programs import Descent, Training

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("*.*.*/")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_same_course(found, expected, tolerance=1e-5):
    """Kernels differ in their rounding between releases and processors."""
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], tolerance, tolerance, err_msg=name)


def spelled(value):
    if isinstance(value, td.Tensor):
        return repr((type(value), value.dtype, value.shape, value.requires_grad, value.tolist()))
    if type(value) is dict:
        return [(key, spelled(item)) for key, item in value.items()]
    return list(map(spelled, value)) if type(value) is list else repr(value)


def test_every_kind_of_value_comes_back(release):
    loaded = td.load(release / "values.safetensors")
    assert spelled(loaded) == spelled(programs.values())
    first, second, transposed = loaded["tied"]
    transposed[0, 1] = 7
    assert first is second and first[1, 0] == 7


def test_training_goes_on_from_state_dicts(release):
    training = Training(seed=5)
    training.load(release / "training.safetensors")
    assert_same_course(training.train(6), recorded(release, "training"))


@pytest.mark.parametrize("name", programs.OPTIMIZERS)
def test_each_optimizer_and_scheduler_goes_on(release, name):
    descent, states = Descent(name), td.load(release / "optimizers.safetensors")[name]
    for part, state in zip(descent.parts, states, strict=True):
        part.load_state_dict(state)
    np.testing.assert_allclose(descent.descend(5), recorded(release, "optimizers")[name], rtol=1e-9)


def resume(release, layout, tolerance=1e-5):
    fabric = td.Fabric("cpu", **programs.LAYOUTS[layout])
    training = Training(seed=5, fabric=fabric)
    assert fabric.load(release / f"{layout}.safetensors", training.state) == {"step": 8}
    course = programs.host_draws() | training.train(6)
    assert_same_course(course, recorded(release, layout)[fabric.global_rank], tolerance)
    return fabric


def test_a_fabric_checkpoint_of_one_process_resumes(release):
    fabric = resume(release, "single", tolerance=2e-3)  # Its products are in float16.
    saved = td.load(release / "single.safetensors")["treadle.fabric"]["scaler"]
    assert fabric._precision.scaler.get_scale() <= saved["scale"] < 2**16


def test_fabric_checkpoints_of_two_ranks_resume(release):
    script = f"""
from tests.released.test_released import HERE, resume
for layout in "ddp", "sharded":
    resume(HERE / "{release.name}", layout)
"""
    status, output = run(*MPIEXEC, "-c", script)
    assert status == 0, output


def test_a_geometry_cache_is_current_and_whole(release):
    path = release / "geometry.safetensors"
    assert programs.preprocessor().is_current(path)
    assert programs.geometry(path) == recorded(release, "geometry")
    with td.flow.GammaBDataset(path) as cache:
        assert (len(cache), cache.get_shape("é/5.png"), cache.get_shape(7)) == (8, (2, 2), (3,))
        assert not cache.eigenpairs([6, 7]).L.any()


def test_the_programs_in_the_manuals_of_releases_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path, None, '__main__')"
    status, output = run(sys.executable, "-c", script, *sorted(HERE.glob("*/manual/*.py")))
    assert status == 0, output
