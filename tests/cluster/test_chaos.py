from chaos import QUICK_CLUSTER_FAULTS, check_run_survives_cluster_faults
from chaos_programs import Script


def test_a_script_survives_one_fault_of_each_quick_kind():
    check_run_survives_cluster_faults(
        Script(steps=10_000), len(QUICK_CLUSTER_FAULTS), seed=0, kinds=QUICK_CLUSTER_FAULTS
    )
