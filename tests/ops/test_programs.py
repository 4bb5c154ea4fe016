import pytest

from tests.ops.harness import DEVICES
from tests.ops.programs import Program


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(100))
def test_eager_compiled_and_pytorch_agree_on_a_random_program(seed, device):
    program = Program(seed)
    print(program)
    program.check(device)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(100, 125))
def test_a_random_program_stays_right_from_one_size_to_the_next(seed):
    program = Program(seed)
    print(program)
    program.check_across_sizes()
