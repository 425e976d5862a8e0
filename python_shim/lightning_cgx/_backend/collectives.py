"""The compressed all-reduce."""

import warnings

import torch
import torch.distributed as dist

from lightning_cgx._backend.arguments import check_type


def all_reduce(
    tensor: torch.Tensor,
    op: "dist.ReduceOp | dist.ReduceOp.RedOpType" = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    bits: int = 4,
    codec: str = "hadamard",
    block_size: int | None = None,
) -> dist.Work | None:
    """Sums or averages ``tensor`` over the ranks, in place, sending ``bits`` bits for each value.

    As ``torch.distributed.all_reduce``, on a ``cgx`` group. All ranks end with the same bits.

    Args:
        op: ``ReduceOp.SUM`` or ``ReduceOp.AVG``.
        bits: 1 to 8, or 32 for an exact result.
        codec: ``"hadamard"`` or ``"minmax"``.
        block_size: How many values share a scale. By default 256 for hadamard and 512 for minmax.
    """
    check_type("tensor", tensor, torch.Tensor)
    check_type("bits", bits, int)
    check_type("codec", codec, str)
    check_type("block_size", block_size, int, optional=True)
    average = op == dist.ReduceOp.AVG
    if not (average or op == dist.ReduceOp.SUM):
        raise ValueError(
            f"op must be ReduceOp.SUM or ReduceOp.AVG, got {op}. Use torch.distributed.all_reduce"
        )
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn(f"rank {dist.get_rank()} is not in the group, so all_reduce does nothing", stacklevel=2)
        return None
    boxed = torch.ops.cgx._all_reduce.default(tensor, boxed_group(group), average, bits, codec, block_size)
    work = dist.Work.unbox(boxed)
    if async_op:
        return work
    work.wait()
    return None


def boxed_group(group: dist.ProcessGroup | None) -> torch.ScriptObject:
    """Returns the group, or the default one, in the form that ops take."""
    group = group or dist.group.WORLD
    if group is None:
        raise ValueError('there is no process group; call torch.distributed.init_process_group("cgx") first')
    return group.boxed()


def future_of(boxed_work: torch.ScriptObject) -> torch.futures.Future[torch.Tensor]:
    """Returns what a DDP hook must return. DDP takes only a future that holds a Python object."""
    return dist.Work.unbox(boxed_work).get_future().then(lambda future: future.value()[0])
