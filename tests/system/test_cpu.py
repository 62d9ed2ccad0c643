import pytest

from uncliff.system.cpu import name_in_cpuinfo, usable_cpus


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_containers_quota_limits_the_cpus(write, tmp_path, files, quota):
    unlimited = usable_cpus(tmp_path)
    for name, text in files.items():
        write(name, text)
    assert usable_cpus(tmp_path) == (quota or unlimited)


def test_the_cpu_is_named():
    assert (
        name_in_cpuinfo("processor\t: 0\nmodel name\t: AMD  EPYC 9B45\n\nprocessor\t: 1") == "AMD EPYC 9B45"
    )
    assert name_in_cpuinfo("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f\n") == "Arm 0x41:0xd4f"
