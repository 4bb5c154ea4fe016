import pytest

from tests.ops.harness import all_cases
from tests.transforms.tables import check_program, check_record, run_interpreted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_an_operation_agrees_with_pytorch_under_vmap_and_jvp(case):
    check_record(case, run_interpreted)


@pytest.mark.parametrize("seed", range(20))
def test_a_compiled_random_program_agrees_with_pytorch_under_vmap_and_jvp(seed):
    check_program(seed)
