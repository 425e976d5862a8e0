"""cgx_utils.cgx_hook, and torch_cgx's settings for single layers."""

import os
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_cgx
from cgx_utils import CGXState, cgx_hook
from support.ranks import run_ranks

SHAPES = {"matrix": (64, 100), "other": (50, 100), "small": (10, 100), "vector": (3000,)}


def gradient(rank, name):
    return torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(rank))


class KnownGradients(nn.ParameterDict):
    def __init__(self):
        super().__init__({name: torch.zeros(shape) for name, shape in SHAPES.items()})

    __call__ = nn.Module.__call__

    def forward(self, rank):
        return sum((parameter * gradient(rank, name)).sum() for name, parameter in self.items())


def rounded(values, bits, size):
    packed = torch.ops.cgx.quantize(values, bits, size, "minmax", 0)
    return torch.ops.cgx.dequantize(packed, values.numel(), values.dtype).view_as(values)


def check_step(model, **compressed):
    """`compressed` gives bits and bucket size by parameter. The others must be exact."""
    model.zero_grad()
    model(dist.get_rank()).backward()
    for name, parameter in model.module.items():
        gradients = [gradient(rank, name) for rank in dist.get_process_group_ranks(model.process_group)]
        mean = torch.stack(gradients).mean(0).to(parameter.dtype)
        if name not in compressed:
            torch.testing.assert_close(parameter.grad, mean)
            continue
        # Two roundings lose between one and two times what a single one of the mean does.
        single = (rounded(mean, *compressed[name]) - mean).square().sum()
        assert 1 < (parameter.grad - mean).square().sum() / single < 2.3, name


def hooked(state, hook=cgx_hook, dtype=torch.float32, **options):
    model = DistributedDataParallel(KnownGradients().to(dtype), process_group=state.process_group, **options)
    model.register_comm_hook(state, hook)
    return model


def take_settings_in_order(rank):
    by_variable = hooked(CGXState(None))
    check_step(by_variable)
    os.environ["CGX_COMPRESSION_QUANTIZATION_BITS"] = "4"
    check_step(by_variable, matrix=(4, 1024), other=(4, 1024))
    os.environ["CGX_COMPRESSION_BUCKET_SIZE"] = "8"
    check_step(by_variable, matrix=(4, 8), other=(4, 8))

    state = pickle.loads(pickle.dumps(CGXState(None, 1000, {"bits": 6})))
    check_step(hooked(state), matrix=(6, 8), other=(6, 8), small=(6, 8))
    state = CGXState(dist.group.WORLD, layer_min_size=6000, compression_params={"bucket_size": 512})
    check_step(hooked(state), matrix=(4, 512))
    check_step(hooked(CGXState(None, compression_params={"bits": 32})))
    check_step(hooked(CGXState(None), dtype=torch.float64))


@pytest.mark.smoke
def test_the_hook_averages_with_settings_from_its_state_and_then_the_variables():
    run_ranks(take_settings_in_order, 2)


def train_in_a_subgroup(rank):
    group = dist.new_group([0, 2])
    if rank != 1:
        check_step(hooked(CGXState(group, 6000, {"bits": 5})), matrix=(5, 1024))


def test_the_hook_averages_over_its_own_group():
    run_ranks(train_in_a_subgroup, 3)


def set_single_layers(rank):
    places = {}

    def spy(state, bucket):
        for index, parameter in enumerate(bucket.parameters()):
            places[next(name for name in SHAPES if SHAPES[name] == parameter.shape)] = bucket.index(), index
        return cgx_hook(state, bucket)

    model = hooked(CGXState(None, compression_params={"bits": 4}), spy, bucket_cap_mb=0.03)
    for _ in range(2):
        check_step(model, matrix=(4, 1024), other=(4, 1024))
    assert len({bucket for bucket, _ in places.values()}) > 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch_cgx.register_layer(*places["matrix"], 6400, 8, 8)
        torch_cgx.set_quantization_bits(*places["other"], 32)
        check_step(model, matrix=(8, 8))
        torch_cgx.set_quantization_bits(*places["matrix"], 5)
        torch_cgx.set_quantization_bits(*places["vector"], 6)
        check_step(model, matrix=(5, 8), vector=(6, 1024))
        torch_cgx.set_quantization_bucket_size(*places["matrix"], 2048)
        check_step(model, matrix=(5, 2048), vector=(6, 1024))
        assert not caught

        torch_cgx.register_layer(*places["small"], 999, 2, 64)
        torch_cgx.set_quantization_bits(40, 0, 2)
        for _ in range(2):
            check_step(model, matrix=(5, 2048), vector=(6, 1024))
    wrong_size, wrong_place = (str(warning.message) for warning in caught)
    assert "bucket {} has no layer {} with 999 values".format(*places["small"]) in wrong_size
    assert "bucket 40 has no layer 0" in wrong_place


def test_single_layers_are_set_by_place_and_a_setting_that_fits_none_draws_one_warning():
    run_ranks(set_single_layers, 2)


def hook_on_gloo(rank):
    with pytest.raises(ValueError, match='init_process_group\\("cgx"\\)'):
        check_step(hooked(CGXState(None)))


def test_another_backend_is_refused():
    run_ranks(hook_on_gloo, 1, backend="gloo")


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (CGXState, ("world",), "process_group must be ProcessGroup or None"),
        (CGXState, (None, -1), "layer_min_size must be 0 or more, got -1"),
        (CGXState, (None, 0, {"bits": 16}), "bits must be .*got 16"),
        (CGXState, (None, 0, {"bits": "4"}), "bits must be int"),
        (CGXState, (None, 0, {"bucket_size": 0}), "bucket_size must be .*got 0"),
        (CGXState, (None, 0, {"bit": 4}), "'bits' and 'bucket_size', got 'bit'"),
        (torch_cgx.register_layer, (0, 0, -5, 4, 512), "numel must be .*got -5"),
        (torch_cgx.set_quantization_bits, (0, -1, 4), "layer_index must be 0 or more"),
        (torch_cgx.set_quantization_bits, (0, 0, 0), "bits must be .*got 0"),
        (torch_cgx.set_quantization_bits, (0, 0, None), "bits must be int"),
        (torch_cgx.set_quantization_bucket_size, (0, 0, 1 << 20), "bucket_size must be .*got 1048576"),
    ],
)
def test_bad_arguments_are_refused_at_once(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
