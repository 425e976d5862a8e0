"""Subgroups, and the parts of torch that are built on them."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.reductions import StorageWeakRef

import lightning_cgx
from support.hosts import run_on_hosts
from support.ranks import run_ranks
from support.stress import SUBGROUPS, stress


def barrier_then_gather(rank):
    groups = [(members, dist.new_group(members)) for members in SUBGROUPS]
    for members, group in groups:
        if rank not in members:
            continue
        dist.barrier(group)
        dist.all_gather_into_tensor(gathered := torch.empty(len(members)), torch.tensor([float(rank)]), group)
        assert gathered.tolist() == members
        lightning_cgx.all_reduce(tensor := torch.full((5000,), float(rank)), group=group, codec="minmax")
        assert (tensor == sum(members)).all()


@pytest.mark.smoke
def test_strided_and_overlapping_subgroups():
    run_ranks(barrier_then_gather, 4)


def test_subgroups_across_hosts():
    run_on_hosts(barrier_then_gather, [2, 2])


def split_twice(rank):
    with pytest.raises(ValueError, match="from 0 to 3, got 4"):
        dist.split_group(split_ranks=[[0, 4]])
    for splits in ([[0, 1], [2, 3]], [[3, 0, 2]], [[0], [1], [2], [3]]):
        group = dist.split_group(split_ranks=splits)
        members = next((members for members in splits if rank in members), None)
        if members is None:
            assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
            continue
        assert dist.get_backend(group) == "cgx"
        dist.all_gather_object(gathered := [None] * len(members), rank, group)
        assert gathered == members
        lightning_cgx.all_reduce(tensor := torch.full((5000,), float(rank)), group=group, codec="minmax")
        assert (tensor == sum(members)).all()
        if len(members) == 3:
            pair = dist.split_group(group, [[0, 2], [1]])
            dist.all_reduce(tensor := torch.tensor([rank]), group=pair)
            assert tensor.item() == (0 if rank == 0 else 5)
            dist.distributed_c10d._world.group_count -= 1  # torch counts groups, and rank 1 made none
        dist.destroy_process_group(group)

    dist.group.WORLD.bound_device_id = torch.device(
        "cpu", 0
    )  # as on a GPU, where new_group takes another path
    barrier_then_gather(rank)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older torch splits only groups on GPUs")
def test_split_group():
    run_on_hosts(split_twice, [2, 2])


def make_and_destroy(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)
    for backend in ["cgx", "cpu:cgx", "cpu:gloo,cuda:cgx", "cgx"]:
        dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=2)
        dist.all_reduce(tensor := torch.ones(3))
        assert tensor.tolist() == [2, 2, 2]
        dist.destroy_process_group(dist.new_group())
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.smoke
def test_backend_strings_and_making_the_group_again():
    run_ranks(make_and_destroy, 2, backend=None)


def destroy_at_once(rank):
    for _ in range(30):
        dist.destroy_process_group(dist.new_group())


@pytest.mark.smoke
def test_a_group_can_be_destroyed_as_soon_as_it_is_made():
    run_ranks(destroy_at_once, 3)


def shard_a_model(rank):
    from torch.distributed.fsdp import fully_shard

    def batch(rank):
        return torch.randn(4, 16, generator=torch.Generator().manual_seed(rank))

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 6))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert dist.get_backend(mesh.get_group("shard")) == "cgx"
    sharded, whole = fully_shard(build(), mesh=mesh), build()
    sharded(batch(rank)).square().mean().backward()
    whole(torch.cat([batch(each) for each in range(4)])).square().mean().backward()
    for ours, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older torch has HSDP only on GPUs")
def test_fsdp_on_a_device_mesh():
    run_ranks(shard_a_model, 4)


@pytest.mark.slow
def test_thousands_of_mixed_calls_in_flight():
    run_ranks(stress, 4, 3000)


def test_mixed_calls_in_flight_on_uneven_hosts():
    run_on_hosts(stress, [3, 1], 2000)


def go_on_after_an_error_in_a_batch(rank):
    with pytest.raises(KeyError), dist._coalescing_manager(device=torch.device("cpu")):
        raise KeyError  # torch never ends the batch, which all later calls then join
    dist.distributed_c10d._world.pg_coalesce_state.clear()
    storages = []
    for _ in range(20):
        dist.all_reduce(tensor := torch.ones(5))
        storages.append(StorageWeakRef(tensor.untyped_storage()))
    return sum(not storage.expired() for storage in storages)


def test_a_batch_that_is_never_ended_keeps_no_finished_calls():
    assert max(run_ranks(go_on_after_an_error_in_a_batch, 2)) <= 2
