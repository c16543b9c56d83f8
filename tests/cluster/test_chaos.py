from chaos import CLUSTER_FAULTS, check_run_survives_cluster_faults
from chaos_programs import Script


def test_a_script_survives_one_fault_of_each_kind():
    check_run_survives_cluster_faults(Script(steps=10_000), len(CLUSTER_FAULTS), seed=0)
