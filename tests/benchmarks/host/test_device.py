"""The stand-in's accounting, on a clock that the test moves."""

import numpy as np
import pytest

from benchmarks.host import floors
from benchmarks.host.stand_in.device import Device


class Clock:
    def __init__(self):
        self.seconds = 0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def device(clock):
    return Device(clock)


@pytest.mark.parametrize(("batch", "ms"), [(1, 4.8), (64, 7.5), (256, 16)])
def test_the_floors_of_decode_steps(batch, ms):
    assert floors.step_s(np.ones(batch), np.full(batch, 2300)) == pytest.approx(ms / 1e3, rel=0.01)


def test_the_floors_of_a_photo():
    assert floors.step_s(np.array([2300]), np.array([2300])) == pytest.approx(0.039, rel=0.01)
    assert floors.tower_s(2300) == pytest.approx(0.017, rel=0.01)


@pytest.mark.parametrize(("host_s", "ends_at"), [(4, 34), (10, 40), (25, 85)])
def test_the_device_is_idle_only_if_the_host_is_slower(clock, device, host_s, ends_at):
    for _ in range(3):
        clock.seconds += host_s
        device.launch(kernels=100)
        device.run(10)
    assert device.free_at == pytest.approx(ends_at)
    clock.seconds = ends_at - 1
    assert device.busy_s() == pytest.approx(29)


def test_a_step_cannot_end_before_its_last_launch(clock, device):
    device.launch(kernels=9)
    clock.seconds = 50
    device.launch()
    device.run(10)
    assert device.free_at == 51


def test_the_overhead_takes_none_of_the_devices_time(clock, device):
    device.launch()
    device.run(10)
    with device.overhead():
        clock.seconds += 100
    clock.seconds += 4
    assert (device.now(), device.busy_s()) == (4, 4)
