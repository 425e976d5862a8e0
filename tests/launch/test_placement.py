"""What Lightning makes of a good launch: uneven nodes, later Trainers, overrides and the choice of GPU."""

import importlib
import logging
import os
import resource
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from recorded_fit import SAMPLES, Recorder, check_reports, make_trainer, read_reports

import lightning_cgx.fabric
from lightning_cgx import CgxEnvironment, CgxStrategy
from support.hosts import run_on_hosts
from support.ranks import CONTEXT, run_ranks

UNEVEN = ["node0", "node0", "node1"]


def fit(strategy=None, **options):
    model = Recorder()
    make_trainer(strategy, **options).fit(model)
    return model.report()


def one_after_another(_rank):
    model, trainer = Recorder(), make_trainer(devices=4, num_nodes=5)
    trainer.fit(model)
    reports = [model.report()]
    trainer.test(model, verbose=False)
    reports += [model.report(), fit()]
    dist.destroy_process_group()
    return [*reports, fit()]


@pytest.mark.smoke
@pytest.mark.slow
def test_fit_then_test_then_more_trainers_on_uneven_nodes():
    for reports in zip(*run_on_hosts(one_after_another, [2, 1], backend=None), strict=True):
        check_reports(reports, UNEVEN)


def count_nodes(_rank):
    os.environ.update(NODE_RANK="1", MASTER_ADDR="localhost", MASTER_PORT="1")
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    places = []
    for make, package in ((Trainer, lightning_cgx), (Fabric, lightning_cgx.fabric)):
        for kind in (package.CgxStrategy, package.CgxShardedStrategy):
            strategy = make(accelerator="cpu", devices=2, num_nodes=3, strategy=kind()).strategy
            places.append((strategy.num_nodes, strategy.world_size, strategy.global_rank))
    return places


def test_every_strategy_that_starts_its_own_processes_takes_the_number_of_nodes():
    [places] = run_ranks(count_nodes, 1, backend=None)
    assert set(places) == {(3, 6, 2)}


def shard_with_fabric(_rank):
    fabric = Fabric(accelerator="cpu", strategy=lightning_cgx.fabric.CgxStrategy())
    fabric.launch()
    seen = [int(sample) for sample in fabric.setup_dataloaders(torch.utils.data.DataLoader(range(SAMPLES)))]
    return seen, (fabric.world_size, fabric.node_rank, fabric.local_rank)


def test_fabric_on_uneven_nodes():
    shards, places = zip(*run_on_hosts(shard_with_fabric, [2, 1], backend=None), strict=True)
    assert sorted(sample for shard in shards for sample in shard) == list(range(SAMPLES))
    assert places == ((3, 0, 0), (3, 0, 1), (3, 1, 0))


def fit_after_own_group(_rank):
    return fit()


def test_a_group_that_the_script_made_is_used():
    check_reports(run_on_hosts(fit_after_own_group, [2, 1]), UNEVEN)


class Site(ClusterEnvironment):
    """A cluster that only its own variables describe."""

    creates_processes_externally = True
    main_address = "127.0.0.1"
    main_port = property(lambda self: int(os.environ["SITE_MASTER_PORT"]))
    detect = staticmethod(lambda: True)

    def world_size(self):
        return int(os.environ["SITE_WORLD_SIZE"])

    def global_rank(self):
        return int(os.environ["SITE_RANK"])

    def local_rank(self):
        return int(os.environ["SITE_LOCAL_RANK"])

    def node_rank(self):
        return int(socket.gethostname()[-1])

    def set_world_size(self, size):
        pass

    set_global_rank = set_world_size


class SiteSubclass(CgxEnvironment):
    main_address, main_port = Site.main_address, Site.main_port
    world_size, global_rank = Site.world_size, Site.global_rank


def move_to_site():
    del os.environ["MASTER_ADDR"]
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT"):
        os.environ[f"SITE_{name}"] = os.environ.pop(name)


def fit_with_each_override(rank):
    move_to_site()
    port = Site().main_port
    by_arguments = CgxEnvironment(global_rank=rank, world_size=3, main_address="127.0.0.1", main_port=port)
    reports = []
    for environment in (by_arguments, SiteSubclass(), Site()):
        reports.append(fit(CgxStrategy(cluster_environment=environment)))
        dist.destroy_process_group()
    return [*reports, fit(plugins=[Site()])]


def test_overrides_by_argument_subclass_and_own_environment():
    for reports in zip(*run_on_hosts(fit_with_each_override, [2, 1], backend=None), strict=True):
        check_reports(reports, UNEVEN)


def test_an_environment_among_the_plugins_is_taken_unless_the_strategy_was_given_one():
    for environment in (LightningEnvironment(), CgxEnvironment()):
        for plugins in (environment, [TorchCheckpointIO(), environment], iter([environment])):
            assert make_trainer(plugins=plugins).strategy.cluster_environment is environment
    assert isinstance(make_trainer(plugins=TorchCheckpointIO()).strategy.cluster_environment, CgxEnvironment)
    fabric = Fabric(accelerator="cpu", strategy=lightning_cgx.fabric.CgxStrategy(), plugins=[environment])
    assert fabric.strategy.cluster_environment is environment
    with pytest.raises(MisconfigurationException, match="set through both strategy class and plugins"):
        make_trainer(CgxStrategy(cluster_environment=CgxEnvironment()), plugins=[environment])


@pytest.mark.parametrize(
    "arguments",
    [{"launcher": "qsub"}, {"world_size": 0}, {"global_rank": 1.5}, {"main_port": 70000}, {"timeout": -1}],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    [(name, value)] = arguments.items()
    with pytest.raises(ValueError, match=f"{name} is '?{value}"):
        CgxEnvironment(**arguments)


@pytest.mark.parametrize(
    "flavour", ["lightning_cgx", "lightning_cgx.pytorch_lightning", "lightning_cgx.fabric"]
)
def test_detection_changes_no_variable(flavour):
    step = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[07-08]"}
    environment_class = importlib.import_module(flavour).CgxEnvironment
    with mock.patch.dict(os.environ, step, clear=True):
        environment = environment_class()
        assert (environment.global_rank(), environment.world_size(), environment.main_address) == (
            3,
            8,
            "n07",
        )
        assert os.environ == step


def choose_gpu(visible, environment=None, **options):
    """Sets up a Trainer on a stand-in for CUDA, and returns its local rank and the GPU that it selects."""
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    gpus = [mock.Mock(uuid=f"{socket.gethostname()}-{number}") for number in visible.split(",")]
    with (
        mock.patch("torch.cuda.device_count", return_value=len(gpus)),
        mock.patch("torch.cuda.get_device_properties", side_effect=gpus.__getitem__),
        mock.patch(
            "torch.cuda.is_available", return_value=False
        ),  # or Lightning would ask about tensor cores
        mock.patch("torch.cuda.set_device") as set_device,
        mock.patch("torch.distributed.init_process_group") as make_group,
    ):
        trainer = make_trainer(CgxStrategy(cluster_environment=environment), accelerator="cuda", **options)
        try:
            trainer.strategy.setup_environment()
        except RuntimeError as error:
            return str(error)
    set_device.assert_called_once_with(trainer.strategy.root_device)
    assert (
        dist.is_initialized() or make_group.mock_calls[0].kwargs["device_id"] == trainer.strategy.root_device
    )
    return trainer.local_rank, trainer.strategy.root_device.index


def leave_together(rank, function, barrier):
    """A stand-in for init_process_group waits for nobody, and one of the ranks serves the store."""
    result = function(rank)
    barrier.wait(60)
    return result


def choose_gpus(rank):
    own = str(7 - rank)
    choices = {
        "shared": choose_gpu("0,1,2" if rank < 2 else "5"),
        "a count": choose_gpu("0,1,2", devices=1),
        "a list": choose_gpu("0,1,2", devices=[2, 1]),
        "own": choose_gpu(own),
        "given": choose_gpu("0,1,2", CgxEnvironment(device_index=2 - rank)),
    }
    with mock.patch.dict(os.environ):
        move_to_site()
        choices["own environment"] = choose_gpu(own, Site())
    return choices | {"too few": choose_gpu("0")}


def test_each_process_selects_its_gpu():
    ranks = run_on_hosts(leave_together, [2, 1], choose_gpus, CONTEXT.Barrier(3), backend=None)
    choices = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    assert all("ranks 0-1 on node0 would use the same GPU" in refusal for refusal in choices.pop("too few"))
    assert choices == {
        "shared": [(0, 0), (1, 1), (0, 0)],
        "a count": [(0, 0), (1, 1), (0, 0)],
        "a list": [(0, 2), (1, 1), (0, 2)],
        "own": [(0, 0), (1, 0), (0, 0)],
        "given": [(0, 2), (1, 1), (0, 0)],
        "own environment": [(0, 0), (1, 0), (0, 0)],
    }


def choose_gpu_in_a_bound_group(rank):
    dist.group.WORLD.bound_device_id = torch.device("cuda", 2 - rank)
    return choose_gpu("0,1,2")


def test_the_gpu_that_a_framework_has_bound_its_group_to_is_kept():
    assert run_ranks(choose_gpu_in_a_bound_group, 2, backend="gloo") == [(0, 2), (1, 1)]


def warnings_of_idle_gpus(rank):
    warnings = []
    for visible in ("0,1,2,3" if rank < 2 else "0,1", "0,1" if rank < 2 else "0", str(rank)):
        with mock.patch.object(logging.getLogger("lightning_cgx"), "warning") as warn:
            choose_gpu(visible)
        warnings.append([call.args[0] for call in warn.mock_calls if "idle" in call.args[0]])
    return warnings


def test_rank_zero_warns_of_visible_gpus_that_no_rank_took():
    first, *others = run_on_hosts(
        leave_together, [2, 1], warnings_of_idle_gpus, CONTEXT.Barrier(3), backend=None
    )
    assert "no rank took them: 2 on node0, 1 on node1." in first[0][0]
    assert first[1:] == [[], []] and others == [[[], [], []]] * 2


def choose_gpu_under_torchrun(rank):
    os.environ.update(TORCHELASTIC_RUN_ID="job", LOCAL_RANK="0")
    return choose_gpu(str(rank), devices=2)


def test_torchrun_with_a_virtual_local_rank():
    choices = run_ranks(leave_together, 2, choose_gpu_under_torchrun, CONTEXT.Barrier(2), backend=None)
    assert choices == [(0, 0), (1, 0)]


def fit_and_test_in_forks(_rank, directory, environment_class):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    strategy = CgxStrategy(start_method="fork", cluster_environment=environment_class())
    model, trainer = Recorder(directory), make_trainer(strategy, devices=2)
    trainer.fit(model)
    trainer.test(model, verbose=False)


@pytest.mark.parametrize("environment_class", [CgxEnvironment, LightningEnvironment])
def test_a_lone_process_forks_the_others(tmp_path, environment_class):
    run_ranks(fit_and_test_in_forks, 1, tmp_path, environment_class, backend=None)
    check_reports(read_reports(tmp_path), [socket.gethostname()] * 2)


def call_roll_of_many(_rank, world_size):
    """Each rank is a thread with a connection of its own to torch's store."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    del os.environ["LOCAL_RANK"]
    ranks = []
    for rank in range(world_size):
        ranks.append(torch.classes.cgx.Environment({"global_rank": str(rank), "world_size": str(world_size)}))
        ranks[-1].start_roll_call([], [], [], 100.0, 0.0, None)
    while not all(rank.poll_roll_call()[0] for rank in ranks):
        pass
    return [rank.place()["local_rank"] for rank in ranks]


@pytest.mark.slow
def test_512_ranks_meet_at_a_real_store():
    assert run_ranks(call_roll_of_many, 1, 512, backend=None) == [list(range(512))]
