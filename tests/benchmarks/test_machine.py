import platform

from benchmarks.common.machine import machine


def test_the_cpu_is_named_from_cpuinfo_or_else_by_its_architecture(tmp_path):
    cpuinfo = tmp_path / "cpuinfo"
    assert machine(cpuinfo).startswith(f"{platform.machine()} with ")
    cpuinfo.write_text("processor\t: 0\nmodel\t\t: 1\nmodel name\t: AMD EPYC 7763\n")
    assert machine(cpuinfo).startswith("AMD EPYC 7763 with ")
