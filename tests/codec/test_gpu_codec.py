"""The CUDA kernel on a real GPU, against the CPU's bits."""

import itertools

import pytest
import torch

from support.codec import BLOCK_SIZES, DTYPES, GOLDEN, digest, normal, packed_in, quantize, varied_blocks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ops = torch.ops.cgx


def expect_the_cpu_s_bits(x, *settings):
    on_cpu, on_gpu = quantize(x.cpu(), *settings, seed=11), quantize(x, *settings, seed=11)
    decoded = ops.dequantize(on_gpu, x.numel(), x.dtype)
    assert on_gpu.device == decoded.device == x.device
    assert torch.equal(on_gpu.cpu(), on_cpu), (x.shape, settings)
    assert digest(decoded) == digest(ops.dequantize(on_cpu, x.numel(), x.dtype)), (x.shape, settings)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_version_1_decodes_as_it_always_has(dtype):
    for golden in GOLDEN:
        assert digest(ops.dequantize(packed_in(golden).cuda(), golden["numel"], dtype)) == golden[str(dtype)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("codec", "size"),
    [*[("hadamard", 32 << i) for i in range(6)], *[("minmax", size) for size in (1, 33, 512, 1024, 2500)]],
)
def test_every_width_and_length(codec, size, dtype):
    for bits, numel in itertools.product(range(1, 9), [1, size, 3 * size // 2 + 1, 40 * size + 7]):
        expect_the_cpu_s_bits(varied_blocks(numel, size, dtype).cuda(), bits, codec, size)


@pytest.mark.parametrize("codec", BLOCK_SIZES)
def test_empty_large_unaligned_and_strided_tensors(codec):
    x = normal(1 << 22).cuda()
    for view in [x[:0], x, x[1:5000], x.half()[3:5000], x[:9000:3]]:
        expect_the_cpu_s_bits(view, 4, codec)
    packed = quantize(x, 4, codec)
    shifted = torch.cat([packed[:1], packed])[1:]
    assert torch.equal(ops.dequantize(shifted, len(x), x.dtype), ops.dequantize(packed, len(x), x.dtype))


@pytest.mark.parametrize("codec", BLOCK_SIZES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("pieces", "sources"), [(5, 2), (1000, 3), (5, 70)])
def test_the_fused_sum_of_many_pieces(codec, dtype, pieces, sources):
    numels = [1 + 211 * i % 1500 for i in range(pieces)]
    layout = (numels, [[4, 32, 3, 8][i % 4] for i in range(pieces)], 256, codec, dtype)

    def fused_on(device):
        plain = [normal(sum(numels), seed=seed).to(dtype).to(device) for seed in range(sources)]
        *packed, result = torch.zeros(
            sources, 4 * sum(numels) + 64 * pieces, dtype=torch.uint8, device=device
        )
        for source, destination in zip(plain[1:], packed, strict=True):
            ops._combine([source], destination, *layout)
        ops._combine([plain[0], *packed], result, *layout, divisor=sources)
        return result.cpu()

    expected = fused_on("cpu")
    assert expected.any() and torch.equal(fused_on("cuda"), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 5000), (300, 768), (129, 131), (70_000, 8)], ids=str)
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "shifted"])
def test_scales_are_measured_and_applied(shape, dtype, offset):
    rows, columns = shape
    matrix = normal(*shape) * normal(rows, 1, seed=1).exp() * normal(columns, seed=2).exp()
    matrix[1::5], matrix[:, 2] = 0, 0
    layout = ([rows * columns], [4], 256, "hadamard", dtype)

    def steps_on(device):
        values = torch.empty(offset + rows * columns, dtype=dtype, device=device)[offset:].view(shape)
        scales = ops._measure_scales(values.copy_(matrix.to(dtype)))
        packed = torch.zeros(rows * columns, dtype=torch.uint8, device=device)
        ops._combine([values], packed, *layout, scales=scales, columns=columns)
        ops._combine([packed], values, *layout, scales=scales, columns=columns)
        return scales.cpu(), packed.cpu(), values.cpu()

    expected = steps_on("cpu")
    assert (expected[2] - matrix).norm() < 0.3 * matrix.norm() and not expected[2][:, 2].any()
    torch.testing.assert_close(steps_on("cuda"), expected, rtol=0, atol=0)


def test_quantize_queues_on_the_current_stream_without_waiting():
    source = normal(1 << 20)
    on_gpu, x = source.cuda(), torch.zeros(1 << 20, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        quantize(x)  # loading the kernel and growing the stream's pool may wait
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 30)
        packed = quantize(x.copy_(on_gpu))
        assert not torch.cuda.current_stream().query()
        assert torch.equal(packed.cpu(), quantize(source))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu():
    expect_the_cpu_s_bits(normal(5000).to("cuda:1"))
    assert torch.cuda.current_device() == 0


def test_bad_bytes_are_refused():
    with pytest.raises(ValueError, match="take 100 bytes, got 99"):
        ops.dequantize(quantize(normal(100).cuda())[:-1], 100, torch.float32)


def test_opcheck():
    x = normal(30, 41).cuda()
    torch.library.opcheck(ops.quantize.default, (x, 3, 256, "hadamard", 7))
    torch.library.opcheck(ops.dequantize.default, (quantize(x), x.numel(), torch.float16))
