"""Every argument of DDPStrategy works, or is refused at once by its name."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx.fabric
from lightning_cgx import CgxEnvironment, CgxStrategy
from support.small_fit import Model, assert_identical, fit, launch, ratio, squared_error, weights

DELAYED = ["delay_all_reduce_named_params", "param_to_hook_all_reduce"]
REFUSED = [
    ("module", torch.nn.Identity()),
    ("device_ids", [0]),
    ("mixed_precision", object()),
    ("ddp_comm_hook", print),
    ("ddp_comm_state", object()),
    ("ddp_comm_wrapper", print),
    ("model_averaging_period", 4),
    ("process_group_backend", "absent"),
    ("process_group_backend", "cpu:gloo,cuda:absent"),
    ("start_method", "thread"),
    ("timeout", 60),
    ("find_unused_params", True),
]


@pytest.mark.parametrize("strategy_class", [CgxStrategy, lightning_cgx.fabric.CgxStrategy])
def test_what_cannot_work_is_refused_by_name(strategy_class):
    for name, value in REFUSED:
        with pytest.raises((TypeError, ValueError), match=name):
            strategy_class(**{name: value})


@pytest.mark.parametrize("name", DELAYED)
def test_the_trainer_refuses_a_delayed_all_reduce_which_it_would_undo(name):
    with pytest.raises(ValueError, match=f"cannot take {name}"):
        CgxStrategy(**{name: [("weight", torch.zeros(1))]})


def working_arguments():
    """Yields models, each with arguments that do not change what is learnt."""
    yield (
        Model(),
        {
            "parallel_devices": [torch.device("cpu")] * 2,
            "cluster_environment": CgxEnvironment(),
            "checkpoint_io": TorchCheckpointIO(),
            "precision_plugin": Precision(),
            "process_group_backend": "gloo",
            "timeout": timedelta(minutes=1),
            "start_method": "popen",
            "output_device": None,
            "dim": 0,
            "broadcast_buffers": False,
            "init_sync": False,
            "check_reduction": False,
            "bucket_cap_mb": 0.01,
            "gradient_as_bucket_view": True,
            "static_graph": True,
        },
    )
    dist.destroy_process_group()
    yield Model(), {"accelerator": CPUAccelerator()}
    yield Model(), {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    yield Model(), {"bucket_cap_mb_list": [1, 2], "batched_grad_copy": True, "forward_sync_buffers": False}
    yield Model(), {"process_group": dist.new_group(backend="gloo"), "lazy_bucket_allocation": True}
    yield Model(), {"device_mesh": init_device_mesh("cpu", (2,))}


def parameters_of(*classes):
    return {name for each in classes for name in inspect.signature(each).parameters} - {"kwargs"}


def fit_with_each(_rank):
    known = parameters_of(DDPStrategy, DistributedDataParallel)  # an older torch has fewer
    results, tried = [], {*DELAYED, *(name for name, _ in REFUSED)}
    for model, arguments in working_arguments():
        strategy = CgxStrategy(**{name: arguments[name] for name in arguments.keys() & known})
        trainer = fit(
            strategy, model, max_epochs=1, accelerator="auto" if "accelerator" in arguments else "cpu"
        )
        assert ratio(strategy.stats()) > 4, arguments
        results.append(weights(trainer))
        tried |= arguments.keys()
    assert known <= tried
    return results, weights(fit(DDPStrategy(), max_epochs=1))


def test_the_rest_train_with_compression():
    (first, exact), (second, _) = launch(fit_with_each, 2)
    start = weights(Model())
    for pair in zip(first, second, strict=True):
        assert_identical(pair)
        assert squared_error(pair[0] - start, exact - start) < 0.05
