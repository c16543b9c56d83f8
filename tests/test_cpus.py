import pytest

from launcher.cpus import read_cpu_quotas


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pods/mine\n", {"pods/mine/cpu.max": "max 100000", "pods/cpu.max": "250000 100000"}, [3]),
        ("4:memory:/\n3:cpu,cpuacct:/hidden\n", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, [2]),
        ("3:cpu,cpuacct:/\n", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, []),
    ],
)
def test_a_quota_is_found_in_any_group_above_the_process(membership, files, expected, tmp_path):
    for name, text in (files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quotas(membership, tmp_path) == expected
