"""What is concluded from a cluster's partitions, and from the speeds of its nodes."""

import pytest
import yaml
from driving import write_job

from launcher import load_job
from launcher.launch.checks.node_probe import findings_from_answers
from launcher.launch.schedulers.slurm.partitions import parse_partitions, partition_problems
from launcher.launch.schedulers.slurm.site_draft import site_text

CLUSTER = parse_partitions("""
cpu*|100|128|256000|(null)|30:00|1-infinite
gpu|6|64|512000|gpu:h100:8(S:0-1),shard:64|2-00:00:00|1-4
gpu|2|32|256000|gpu:a100:2(S:0),gpu:a100:2(S:1)|2-00:00:00|1-4
""")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("resources.time=30", None),
        ("resources.time=31", "cpu allows 30m"),
        ("resources.gpus_per_node=8", "Set slurm.partition to one of: gpu"),
        ("resources.gpus_per_node=8 slurm.partition=cpu,gpu", None),
        ("slurm.partition=gpus", "Did you mean gpu?"),
        ("slurm.partition=gpu resources.gpus_per_node=4 resources.gpu_type=a100 resources.nodes=3", "2 at most"),
        ("slurm.partition=gpu resources.gpus_per_node=1 resources.gpu_type=H100", "Did you mean h100?"),
        ("slurm.partition=gpu resources.gpus_per_node=8 resources.cpus_per_rank=12", "Ask for 8 or fewer"),
        ("slurm.partition=gpu resources.nodes=5", "4 at most"),
        ("resources.memory_per_node=256G", "have 250G"),
    ],
)
def test_what_a_partition_lacks_is_named(overrides, expected):
    problems = partition_problems(load_job(write_job("job.yaml"), overrides.split()), CLUSTER)
    assert len(problems) == 1 and expected in problems[0] if expected else not problems


def test_a_drafted_site_takes_the_partition_with_gpus():
    drafted = yaml.safe_load(site_text("alpine", CLUSTER, "010", counts_gpus=False))
    assert drafted == {"slurm": {"partition": "gpu", "account": "010", "gpu_flag": "gres"}}


def test_a_node_is_slow_if_one_of_its_gpus_is():
    speeds = [("a", 700), ("a", 690), ("b", 710), ("b", 300), ("c", 650), ("c", 660)]
    answers = [{"probe": "compute", "host": host, "gflops": speed} for host, speed in speeds]
    findings = findings_from_answers(answers, nodes=3)
    [warning] = [finding.message for finding in findings if finding.level == "warning"]
    assert "b is slow" in warning and "exclude=b" in warning
