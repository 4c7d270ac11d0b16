"""Which GPUs `tandem serve` gives to its tiers, on simulated machines."""

import pytest

from tandem import flags
from tandem.launcher.placement import Machine, place
from tandem_compute.devices import Hardware
from tandem_core.contract import GB
from tandem_core.errors import StartupError


def placed(cards, tower_gb=1.5, **given):
    settings = {key: flags.SERVING_BY_KEY[key].parse(value) for key, value in given.items()}
    return place(Machine([16 * GB] * cards, "float16", int(tower_gb * GB)), settings)


@pytest.mark.parametrize(
    ("cards", "settings", "encoders", "decoders"),
    [
        (0, {}, "auto", "auto"),
        (1, {}, "0", "0"),
        (4, {}, "1", "0"),
        (4, {"encoders": 2, "decoders": 2}, "2 3", "0 1"),
        (4, {"tensor_parallel_size": 2, "decoders": 2}, "0,1", "0,1 2,3"),
        (4, {"tensor_parallel_size": 2, "tower_gb": 13}, "2,3", "0,1"),
        (3, {"tensor_parallel_size": 2, "tower_gb": 13}, "0,1,2", "0,1"),
        (4, {"encoder_devices": "0,1"}, "0,1", "2"),
        (4, {"encoder_devices": "0,1", "encoders": 2, "decoder_devices": "cuda:3"}, "0 1", "3"),
        (4, {"device": "2,3"}, "3", "2"),
        (2, {"encoder_devices": "cpu"}, "cpu", "0"),
        (2, {"decoder_devices": "cpu"}, "0", "cpu"),
        (2, {"kernels": "avx2"}, "cpu", "cpu"),
        (2, {"kernels": "torch", "encoder_devices": "1"}, "1", "cpu"),
    ],
)
def test_each_replicas_devices(cards, settings, encoders, decoders):
    result = placed(cards, **settings)
    for tier, expected in (("encoder", encoders), ("decoder", decoders)):
        assert " ".join(own["device"].replace("cuda:", "") for own in result[tier]) == expected
        assert {own.get("dtype") for own in result[tier]} == {"float16" if cards else None}


def test_decoders_leave_room_for_whatever_shares_their_card():
    def shares(*arguments, **settings):
        return [own["gpu_memory_utilization"] for own in placed(*arguments, **settings)["decoder"]]

    assert shares(2) == pytest.approx([0.9])
    assert shares(1) == pytest.approx([0.9 - (1.5 + 2.5) / 16])
    assert shares(1, decoders=2, gpu_memory_utilization=0.75) == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tensor_parallel_size": 4}, "needs 4 GPUs, and the decoder has 2"),
        ({"decoder_devices": "2"}, "cuda:2, but only 2"),
        ({"decoder_devices": "0,1"}, "names 2 GPUs, and only 1 would be used"),
        ({"encoder_devices": "0", "decoder_devices": "0", "tower_gb": 13}, "no room on cuda:0"),
        ({"device": "gpu"}, "not auto, cpu, cuda"),
        ({"device": "cuda:0,0"}, "twice"),
    ],
)
def test_a_placement_that_cannot_work(settings, words):
    with pytest.raises(StartupError, match=words):
        placed(2, **settings)


@pytest.fixture
def cards(monkeypatch):
    """A list for the test to fill with the compute capability of each simulated GPU."""
    from torch import cuda

    found = []
    monkeypatch.setattr(cuda, "is_available", lambda: bool(found))
    monkeypatch.setattr(cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(cuda, "get_device_capability", lambda c: found[getattr(c, "index", c)])
    monkeypatch.setattr(cuda, "get_device_name", lambda _: "Tesla T4")
    return found


def test_a_tier_chooses_its_device_and_precision(cards):
    def chosen(*flags, **options):
        hardware = Hardware.choose(*flags, **options)
        return ",".join(map(str, hardware.devices)), hardware.dtype

    assert chosen("auto", "auto") == ("cpu", "bfloat16")
    with pytest.raises(StartupError, match="--device cuda needs 1 GPU"):
        chosen("cuda", "auto")
    cards += [(8, 0), (9, 0)]
    assert chosen("auto", "auto", gpu_count=2) == ("cuda:0,cuda:1", "bfloat16")
    assert chosen("cpu", "float32") == ("cpu", "float32")
    cards[0] = (7, 5)
    assert chosen("cuda:1", "auto") == ("cuda:1", "float16")
    with pytest.raises(StartupError, match=r"T4 has no bfloat16\. Use --dtype float16"):
        chosen("cuda", "bfloat16")
    cards[0] = (6, 1)
    assert chosen("auto", "auto") == ("cpu", "bfloat16")
