"""Many mixed calls in flight at once, on four ranks and their subgroups."""

import random
import zlib

import torch
import torch.distributed as dist

import lightning_cgx

SUBGROUPS = [[0, 2], [1, 3], [0, 1, 2], [1, 2, 3], [3]]


def assert_near(actual, terms, bits, label):
    """`actual` is as near to the sum of `terms`, each of variance 1, as `bits` allow."""
    errors, bound = (actual - sum(terms)).square() / len(terms), 12 * 4.0**-bits
    assert errors.mean() < bound, label
    # A block may have a clipped outlier. One that lacks a term has an error of 1/4 or more.
    assert torch.nn.functional.avg_pool1d(errors[None], 256, ceil_mode=True).max() < bound + 0.05, label


def stress(rank, calls, device="cpu"):
    """minmax gets constant blocks, which it packs without loss. hadamard gets noise, and must come near."""
    groups = [([0, 1, 2, 3], None), *((members, dist.new_group(members)) for members in SUBGROUPS)]
    noise = torch.randn(1_300_000, generator=torch.Generator().manual_seed(0))
    choices, pending, digests = random.Random(2024), [], {}

    def check(work, future, tensor, expected, call, kind, bits):
        if future:
            tensor = future.wait()
        else:
            work.wait()
        if kind == "hadamard":
            assert_near(tensor.cpu(), expected, bits, (call, kind))
            digests[call] = zlib.crc32(tensor.cpu().numpy())
        else:
            assert torch.equal(tensor.cpu(), expected.float()), (call, kind)

    for call in range(calls):
        members, group = choices.choice(groups)
        kind = choices.choice(["hadamard", "minmax", "sum", "max", "broadcast", "barrier"])
        numel = choices.choices([1, 700, 20_000, 1_200_000], [20, 20, 20, 1])[0]
        bits, root = choices.randint(1, 8), choices.choice(members)
        if rank not in members:
            continue
        if kind == "hadamard":
            expected = [noise[4 * call + member :][:numel] for member in members]
            tensor = expected[members.index(rank)].to(device, copy=True)
        else:
            pattern = (torch.arange(numel) // 512 + call) % 100
            tensor = (pattern + rank).float().to(device)
            expected = len(members) * pattern + sum(members)
        options = {"group": group, "async_op": True}
        if kind in ("hadamard", "minmax"):
            work = lightning_cgx.all_reduce(tensor, bits=bits, codec=kind, **options)
        elif kind == "sum":
            work = dist.all_reduce(tensor, **options)
        elif kind == "max":
            work, expected = dist.all_reduce(tensor, dist.ReduceOp.MAX, **options), pattern + max(members)
        elif kind == "broadcast":
            work, expected = dist.broadcast(tensor, root, **options), pattern + root
        else:
            work, expected = dist.barrier(**options), pattern + rank
        # Some results are read by a callback, at the moment when the call says that it is complete.
        calls_back = kind != "barrier" and (call + rank) % 3 == 0
        future = work.get_future().then(lambda done: done.value()[0].clone()) if calls_back else None
        pending.append((work, future, tensor, expected, call, kind, bits))
        # Each rank lets a different number of calls pile up.
        while len(pending) > 3 + 7 * rank:
            check(*pending.pop(0))
    for entry in pending:
        check(*entry)

    dist.all_gather_object(everyones := [None] * 4, digests)
    assert digests
    for theirs in everyones:
        assert not [call for call in digests.keys() & theirs.keys() if digests[call] != theirs[call]]
