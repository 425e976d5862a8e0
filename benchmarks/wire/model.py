"""Predicts an all-reduce's time on more hosts than can be measured, with one rank and one link each."""

import math
from dataclasses import dataclass

TCP_PAYLOAD = 1448 / 1514
PACKED_FRACTION = 4.125 / 32
# As ops/group/pipelines.cpp chooses them, with the default scratch memory.
SEGMENT_RAW_BYTES = 2 << 20
MOST_SEGMENT_PACKED_BYTES = (64 << 20) / 24


@dataclass(frozen=True)
class Model:
    seconds_per_byte: float  # of processor time, on two hosts
    seconds_per_message: float  # likewise, for one message sent and one received
    latency: float
    cores_per_rank: float = 1

    def gloo(self, hosts: int, size: int, mbit: int) -> float:
        """A ring: every byte goes around twice, in steps that each wait for the one before."""
        return self._on_the_wire(hosts, size, mbit) + 2 * (hosts - 1) * self.latency

    def cgx(self, hosts: int, size: int, mbit: int) -> float:
        """The wire and the processor work at once, apart from the first and the last segment."""
        packed = size * PACKED_FRACTION
        segment = SEGMENT_RAW_BYTES * max(2, hosts // 4)
        segments = math.ceil(max(size / segment, packed / MOST_SEGMENT_PACKED_BYTES))
        # A rank encodes the tensor once, and decodes it once and the others' shares of it again.
        passes = (3 - 1 / hosts) / (3 - 1 / 2)
        work = passes * size * self.seconds_per_byte + 2 * (hosts - 1) * segments * self.seconds_per_message
        shorter, longer = sorted([self._on_the_wire(hosts, packed, mbit), work / self.cores_per_rank])
        return longer + shorter / segments + 3 * self.latency

    @staticmethod
    def _on_the_wire(hosts: int, size: float, mbit: int) -> float:
        return 2 * (hosts - 1) / hosts * size * 8 / (mbit * 1e6 * TCP_PAYLOAD)
