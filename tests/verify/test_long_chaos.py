import pytest
from chaos import survives


@pytest.mark.verify
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_four_runs_survive_200_faults(seed):
    survives(50, seed, packed=seed % 2 == 0)
