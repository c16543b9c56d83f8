import pytest
from chaos import check_run_survives_faults


@pytest.mark.verify
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_four_runs_survive_200_faults(seed):
    check_run_survives_faults(50, seed, packed=seed % 2 == 0)
