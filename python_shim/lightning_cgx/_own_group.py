"""Finds a ``cgx`` group to work over, where another framework has made the program's groups."""

import weakref
from typing import Any

import torch.distributed as dist

from lightning_cgx._backend import groups

_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def cgx_group(group: Any = None) -> dist.ProcessGroup:
    """Returns `group` if its backend is ours, and else a group of the same ranks. All of them must call."""
    group = group or dist.group.WORLD
    if groups.NAME in dist.get_backend(group):
        return group
    if group not in _twins:
        ranks = dist.get_process_group_ranks(group)
        is_part = len(ranks) < dist.get_world_size()
        _twins[group] = dist.new_group(ranks, backend=groups.NAME, use_local_synchronization=is_part)
    return _twins[group]
