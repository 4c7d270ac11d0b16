"""Damages videos as disks, networks and power cuts do."""

import io

import av


def packets_of(data):
    with av.open(io.BytesIO(data)) as source:
        return [packet for packet in source.demux(video=0) if packet.size]


def zeroed(data, numbers, *, kept=0):
    """Overwrites packets with zeros, apart from the first `kept` bytes of each."""
    packets, damaged = packets_of(data), bytearray(data)
    for number in numbers:
        packet = packets[number]
        start = data.index(bytes(packet), packet.pos)
        damaged[start + kept : start + packet.size] = bytes(packet.size - kept)
    return bytes(damaged)


def cut_in(data, number):
    """Ends the file in the middle of a packet."""
    packet = packets_of(data)[number]
    return data[: data.index(bytes(packet), packet.pos) + packet.size // 2]
