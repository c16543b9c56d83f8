"""200 faults in all. The trainer and a user's script each meet every kind on the testbed six times."""

import pytest
from chaos import check_run_survives_cluster_faults, check_run_survives_faults
from chaos_programs import Script, Trainer

pytestmark = [pytest.mark.verify, pytest.mark.fork_server]


def test_the_trainer_survives_44_faults_on_this_machine():
    check_run_survives_faults(Trainer(packed=True), 44, seed=1)


@pytest.mark.parametrize(("seed", "packed"), [(2, False), (3, True)])
def test_the_trainer_survives_39_faults_on_the_cluster(seed, packed):
    check_run_survives_cluster_faults(Trainer(packed), 39, seed)


@pytest.mark.parametrize("seed", [4, 5])
def test_a_script_survives_39_faults_on_the_cluster(seed):
    check_run_survives_cluster_faults(Script(steps=40_000), 39, seed)
