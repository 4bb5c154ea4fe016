"""What a released version wrote opens whole, and training goes on from it as it would have."""

import json

import numpy as np
import pytest

import treadle as td
from tests.fabric.support import MPIEXEC, run
from tests.released import programs
from tests.released.programs import RELEASED, Descent, Training


def recorded(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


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


def test_every_kind_of_value_comes_back():
    loaded = td.load(RELEASED / "values.safetensors")
    assert spelled(loaded) == spelled(programs.values())
    first, second, transposed = loaded["tied"]
    transposed[0, 1] = 7
    assert first is second and first[1, 0] == 7


def test_training_goes_on_from_state_dicts():
    training = Training(seed=5)
    training.load(RELEASED / "training.safetensors")
    assert_same_course(training.train(6), recorded("training"))


@pytest.mark.parametrize("name", programs.OPTIMIZERS)
def test_each_optimizer_and_scheduler_goes_on(name):
    descent, states = Descent(name), td.load(RELEASED / "optimizers.safetensors")[name]
    for part, state in zip(descent.parts, states, strict=True):
        part.load_state_dict(state)
    np.testing.assert_allclose(descent.descend(5), recorded("optimizers")[name], rtol=1e-9)


def resume(layout, tolerance=1e-5):
    fabric = td.Fabric("cpu", **programs.LAYOUTS[layout])
    training = Training(seed=5, fabric=fabric)
    assert fabric.load(RELEASED / f"{layout}.safetensors", training.state) == {"step": 8}
    course = programs.host_draws() | training.train(6)
    assert_same_course(course, recorded(layout)[fabric.global_rank], tolerance)
    return fabric


def test_a_fabric_checkpoint_of_one_process_resumes():
    fabric = resume("single", tolerance=2e-3)  # Its products are in float16.
    saved = td.load(RELEASED / "single.safetensors")["treadle.fabric"]["scaler"]
    assert fabric._precision.scaler.get_scale() <= saved["scale"] < 2**16


def test_fabric_checkpoints_of_two_ranks_resume():
    script = "from tests.released.test_released import resume; resume('ddp'); resume('sharded')"
    status, output = run(*MPIEXEC, "-c", script)
    assert status == 0, output


def test_a_geometry_cache_is_current_and_whole():
    path = RELEASED / "geometry.safetensors"
    assert programs.preprocessor().is_current(path)
    assert programs.geometry(path) == recorded("geometry")
    with td.flow.GammaBDataset(path) as cache:
        assert (len(cache), cache.get_shape("é/5.png"), cache.get_shape(7)) == (8, (2, 2), (3,))
        assert not cache.eigenpairs([6, 7]).L.any()
