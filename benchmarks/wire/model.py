"""Predicts an all-reduce's time on more hosts than can be measured. Each host has one link."""

import math
from dataclasses import dataclass

TCP_PAYLOAD = 1448 / 1514
PACKED_FRACTION = 4.125 / 32
FAN_OUT = 8  # see ops/control/tree.h
# As ops/group/pipelines.cpp chooses them, with the default scratch memory.
SEGMENT_RAW_BYTES = 2 << 20
SLOT_BYTES = (64 << 20) / 8
RAW_BLOCK_BYTES = 1024 + 64  # with its alignment


@dataclass(frozen=True)
class Cluster:
    hosts: int
    ranks_per_host: int = 1
    mbit: float = math.inf
    latency: float = 0
    cores: float = math.inf  # that all ranks share; by default each has its own

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host

    @property
    def levels(self) -> int:
        """Of the tree of monitors, below its roots and between hosts."""
        host, levels = self.hosts - 1, 0
        while host >= FAN_OUT:
            host, levels = host // FAN_OUT - 1, levels + 1
        return levels

    @property
    def control_messages(self) -> int:
        """That all ranks together send for one call."""
        roots = min(self.hosts, FAN_OUT)
        return roots * (roots - 1) + 2 * (self.ranks - roots)

    @property
    def busiest_branches(self) -> int:
        return min(self.hosts, 2 * FAN_OUT) - 1 + min(self.ranks_per_host - 1, FAN_OUT)

    def segments(self, size: int) -> int:
        raw = SEGMENT_RAW_BYTES * max(1 if self.ranks_per_host > 1 else 2, self.ranks // 4)
        if self.ranks_per_host == 1:
            return math.ceil(max(size / raw, size * PACKED_FRACTION / (SLOT_BYTES / 3)))
        # Neighbours exchange raw values, and every shard may take one block more than its share.
        raw = min(raw, SLOT_BYTES / (2.5 + 0.25 / self.ranks_per_host))
        return math.ceil(size / (raw - self.ranks * RAW_BLOCK_BYTES))

    def data_messages(self, size: int) -> int:
        """That one rank sends to other hosts."""
        return 2 * (self.hosts - 1) * self.segments(size)

    def on_the_wire(self, size: float, members: int) -> float:
        return 2 * (members - 1) / members * size * 8 / (self.mbit * 1e6 * TCP_PAYLOAD)


@dataclass(frozen=True)
class Model:
    """The costs are in processor time, and that of a message is for sending and for receiving it."""

    seconds_per_byte: float  # on two hosts
    seconds_per_message: float
    seconds_per_control_message: float
    seconds_per_gloo_step: float

    def gloo(self, cluster: Cluster, size: int) -> float:
        """A ring: every byte goes around twice, in steps that each wait for the one before."""
        steps = 2 * (cluster.ranks - 1) * self.seconds_per_gloo_step
        return (
            max(cluster.on_the_wire(size, cluster.ranks), steps) + 2 * (cluster.hosts - 1) * cluster.latency
        )

    def agreement(self, cluster: Cluster) -> float:
        """Also the time of a tiny exact all-reduce. Each monitor on the way serves its branches in turn."""
        on_the_way = min(cluster.hosts, FAN_OUT) - 1 + FAN_OUT * cluster.levels + cluster.ranks_per_host - 1
        messages = max(on_the_way, cluster.control_messages / cluster.cores)
        return messages * self.seconds_per_control_message + (2 * cluster.levels + 1) * cluster.latency

    def cgx(self, cluster: Cluster, size: int) -> float:
        """The wire and the processor work at once, apart from the first and the last segment."""
        # A rank encodes its part, and decodes the others' shares of it and then the whole tensor. Where it
        # has neighbours, it first copies their parts and sums its own.
        passes = (2 - 1 / cluster.hosts) / cluster.ranks_per_host + (1 if cluster.ranks_per_host == 1 else 3)
        work = passes / 2.5 * size * self.seconds_per_byte
        work += cluster.data_messages(size) * self.seconds_per_message
        work *= max(1, cluster.ranks / cluster.cores)
        shorter, longer = sorted([cluster.on_the_wire(size * PACKED_FRACTION, cluster.hosts), work])
        return self.agreement(cluster) + longer + shorter / cluster.segments(size) + 3 * cluster.latency
