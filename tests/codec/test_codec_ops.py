"""quantize and dequantize as PyTorch operators: their inputs, their errors, and torch's other machinery."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lightning_cgx
from support.codec import BLOCK_SIZES, DTYPES, normal, quantize, round_trip, squared_error

ops = torch.ops.cgx
each_codec = pytest.mark.parametrize("codec", BLOCK_SIZES)


@pytest.mark.smoke
def test_the_schemas_are_frozen():
    assert [str(op.default._schema) for op in (ops.quantize, ops.dequantize)] == [
        "cgx::quantize(Tensor x, int bits, int block_size, str codec, SymInt seed) -> Tensor",
        "cgx::dequantize(Tensor packed, SymInt numel, ScalarType dtype) -> Tensor",
    ]


@each_codec
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_length_works(codec, dtype):
    for numel in [*range(1, 70), 255, 256, 257, 511, 513, 1023, 1025, 5000]:
        x = normal(numel, seed=numel).to(dtype)
        assert squared_error(x, round_trip(x, 8, codec)) < 4e-4, numel


@each_codec
@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_0_d_tensors_work(codec, shape):
    x = torch.ones(shape)
    torch.testing.assert_close(round_trip(x, 8, codec), x, atol=0.01, rtol=0)


@each_codec
def test_values_are_taken_in_row_major_order_whatever_their_layout(codec):
    base = normal(40, 50)
    negated = torch.view_as_complex(base.view(-1, 2)).conj().imag
    for x in [base.T, base[::2, 1::3], base[0].expand(9, 50), base.view(-1)[1:], negated]:
        assert torch.equal(quantize(x, 4, codec), quantize(torch.tensor(x.tolist()), 4, codec))


@each_codec
def test_packed_bytes_may_be_strided_or_unaligned(codec):
    x = normal(3000)
    packed = quantize(x, 4, codec)
    for view in [torch.stack([packed, packed], 1)[:, 0], torch.cat([packed[:1], packed])[1:]]:
        assert torch.equal(ops.dequantize(view, 3000, x.dtype), round_trip(x, 4, codec))


@each_codec
def test_threads_change_nothing(codec):
    x = normal(400_003)
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append((quantize(x, 3, codec), round_trip(x, 3, codec)))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_the_seed_alone_decides_the_rounding():
    x = normal(1000)
    state = torch.get_rng_state()
    seeds = [0, 1, -1, 2**32, 2**63 - 1, -(2**63)]
    results = [round_trip(x, seed=seed) for seed in seeds]
    assert len(torch.stack(results).unique(dim=0)) == len(seeds)
    assert all(squared_error(x, result) < 0.015 for result in results)
    assert torch.equal(round_trip(x, seed=1), results[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_parameter_is_taken_as_data():
    x = normal(100)
    decoded = round_trip(torch.nn.Parameter(x))
    assert not decoded.requires_grad and torch.equal(decoded, round_trip(x))


@pytest.mark.smoke
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        *[({"bits": bits}, f"bits must be from 1 to 8, got {bits}") for bits in (0, -1, 9, 32, 2**32 + 4)],
        ({"codec": "Hadamard"}, "'hadamard' or 'minmax', got 'Hadamard'"),
        *[
            ({"block_size": size}, f"power of two from 32 to 1024 for the hadamard codec, got {size}")
            for size in (0, -256, 16, 100, 2048, 2**32 + 256)
        ],
        *[
            ({"codec": "minmax", "block_size": size}, f"from 1 to {2**30} for the minmax codec, got {size}")
            for size in (0, -1, 2**30 + 1)
        ],
        *[
            ({"x": torch.ones(9, dtype=getattr(torch, name))}, f"float32, float16 or bfloat16, got {name}")
            for name in ("float64", "int32", "bool", "complex64")
        ],
    ],
)
def test_quantize_names_what_is_wrong(wrong, message, device):
    arguments = {"x": torch.ones(9), "bits": 4, "block_size": 256, "codec": "hadamard", "seed": 0} | wrong
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.quantize(**arguments | {"x": arguments["x"].to(device)})


def with_byte(index, value):
    return lambda packed: packed.index_fill(0, torch.tensor(index), value)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed.float(), "1-D uint8 tensor that cgx::quantize returned, got a 1-D float32"),
        (lambda packed: packed[None], "got a 2-D uint8"),
        (lambda packed: packed[:0], "it has 0 bytes, and the header alone takes 32"),
        (lambda packed: packed[:31], "it has 31 bytes"),
        (
            lambda packed: packed[:-1],
            "its 100 values (4 bits, hadamard, blocks of 256) take 100 bytes, got 99",
        ),
        (lambda packed: packed.repeat(2), "take 100 bytes, got 200"),
        (with_byte(0, 0), "must start with the bytes 434758 ('CGX'), got 004758"),
        (with_byte(3, 2), "format version 2, and this library reads version 1"),
        (with_byte(4, 2), "codec must be 0 (hadamard) or 1 (minmax), got 2"),
        (with_byte(5, 32), "bits must be from 1 to 8, got 32"),
        (with_byte(11, 7), "bytes 6 to 11 of its header must be 0, got 7"),
        (with_byte(13, 0), "power of two from 32 to 1024 for the hadamard codec, got 0"),
        (with_byte(25, 1), "its 356 values"),
        (with_byte(31, 128), f"under 2^56 values, got {2**63 + 100}"),
    ],
)
def test_dequantize_names_what_is_wrong_with_the_bytes(damage, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.dequantize(damage(quantize(normal(100))), 100, torch.float32)


def test_dequantize_names_a_wrong_length_or_dtype():
    packed = quantize(normal(100))
    for numel in (-1, 0, 99, 101, 2**62):
        with pytest.raises(ValueError, match=f"the 100 values that were packed, got {numel}"):
            ops.dequantize(packed, numel, torch.float32)
    for device in ("cpu", "meta"):
        with pytest.raises(ValueError, match="float32, float16 or bfloat16, got float64"):
            ops.dequantize(packed.to(device), 100, torch.float64)


@pytest.mark.parametrize(("codec", "block_size"), [("hadamard", 32), ("hadamard", 256), ("minmax", 100)])
def test_meta_tensors_get_the_real_size(codec, block_size):
    for numel in range(2 * block_size + 2):
        x, bits = torch.ones(numel), 1 + numel % 8
        assert (
            quantize(x.to("meta"), bits, codec, block_size).shape
            == quantize(x, bits, codec, block_size).shape
        )


@pytest.mark.smoke
@each_codec
def test_opcheck(codec):
    x = normal(30, 41).bfloat16()
    torch.library.opcheck(ops.quantize.default, (x.T.requires_grad_(), 3, BLOCK_SIZES[codec], codec, 7))
    torch.library.opcheck(ops.dequantize.default, (quantize(x, 3, codec), x.numel(), torch.float16))


@pytest.mark.smoke
@each_codec
def test_one_compiled_graph_serves_every_length_and_seed(codec):
    def function(x, seed):
        packed = ops.quantize(x, 4, 256, codec, seed)
        return packed, ops.dequantize(packed, x.numel(), x.dtype)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(normal(1000), 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        for numel, seed in [(5, 3), (256, 4), (777, 2**40)]:
            assert all(map(torch.equal, compiled(normal(numel), seed), function(normal(numel), seed)))


@pytest.mark.smoke
def test_torchscript_and_the_example_need_only_the_library(tmp_path):
    source = """
def forward(x: Tensor, seed: int) -> Tensor:
    return torch.ops.cgx.dequantize(torch.ops.cgx.quantize(x, 4, 256, "hadamard", seed), x.numel(), x.dtype)
"""
    program = f"""
import runpy, sys, torch
runpy.run_path({str(Path(__file__).parents[2] / "examples/ops_only.py")!r})
torch.jit.CompilationUnit({source!r}).forward.save("function.pt")
from torch.jit._serialization import load  # torch.jit.load, which newer releases no longer export
torch.save(load("function.pt")(torch.arange(999.0), 5), "result.pt")
assert "lightning_cgx" not in sys.modules
"""
    command = [sys.executable, "-c", program, lightning_cgx.library_path()]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True, timeout=120)
    assert "hadamard 4 bits:  7.8x smaller, squared error 0.009" in output.stdout
    assert torch.equal(torch.load(tmp_path / "result.pt"), round_trip(torch.arange(999.0), seed=5))
