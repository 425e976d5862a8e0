"""Times the codecs against a plain copy, on one core or one GPU, and prints Markdown tables.

    python benchmarks/kernels.py [--device cuda] [--codecs hadamard] [--bits 4] [--dtypes float32]

Each run of a kernel follows a run of the copy, and a figure is the median of their ratios, so that a busy
host slows both alike. On a GPU, the last lines hold the scales, encode and decode against their target.
"""

import argparse
import ctypes
import itertools
import statistics
import time
from collections.abc import Callable

import torch

import lightning_cgx  # noqa: F401 (loads the ops)

BLOCK_SIZES = {"hadamard": 256, "minmax": 512}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
GPU_TARGET = 0.7  # of a device copy's bandwidth, for float32
COLUMNS = 1024  # of the matrix that the values make on a GPU, where the kernels are timed with its scales

Work = Callable[[], object]


def seconds_on_cpu(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def seconds_on_gpu(work: Work, launches: int = 10) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # keeps the GPU busy while the timed launches are queued
    start.record()
    for _ in range(launches):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / launches


class Benchmark:
    def __init__(self, device: torch.device, mebibytes: int, runs: int, path: str | None) -> None:
        self.values = torch.randn(mebibytes << 18, device=device)
        self.copied = torch.empty_like(self.values)
        self.on_gpu = device.type == "cuda"
        self.runs = runs
        self.path = path

    def copy(self) -> None:
        if self.on_gpu:
            self.copied.copy_(self.values)
        else:
            ctypes.memmove(self.copied.data_ptr(), self.values.data_ptr(), self.values.nbytes)

    def compare(self, work: Work, peer: Work) -> tuple[float, float]:
        """Returns the work's values per second, and its speed over the peer's."""
        seconds = seconds_on_gpu if self.on_gpu else seconds_on_cpu
        pairs = [(seconds(peer), seconds(work)) for _ in range(1 + self.runs)][1:]
        rate = self.values.numel() / statistics.median(ours for _, ours in pairs)
        return rate, statistics.median(theirs / ours for theirs, ours in pairs)

    def kernels(self, codec: str, bits: int, dtype: torch.dtype) -> list[tuple[float, float]]:
        """Encode, decode and decode-sum-encode between existing buffers, as the collective runs them."""
        plain = self.values.to(dtype, copy=True)
        packed = torch.ops.cgx.quantize(plain, bits, BLOCK_SIZES[codec], codec, 0)
        decoded, repacked = torch.empty_like(plain), torch.empty_like(packed)
        options: dict[str, object] = {"path": self.path}
        if self.on_gpu:
            options |= {"scales": torch.ops.cgx._measure_scales(plain.view(-1, COLUMNS)), "columns": COLUMNS}

        def measure(sources: list[torch.Tensor], destination: torch.Tensor) -> tuple[float, float]:
            arguments = (sources, destination, [plain.numel()], [bits], BLOCK_SIZES[codec], codec, dtype)
            rate, ratio = self.compare(lambda: torch.ops.cgx._combine(*arguments, **options), self.copy)
            if self.on_gpu:
                ratio *= sum(tensor.nbytes for tensor in [*sources, destination]) / (2 * self.values.nbytes)
            return rate, ratio

        return [measure([plain], packed), measure([packed], decoded), measure([packed, plain], repacked)]

    def scales(self, dtype: torch.dtype) -> float:
        """Bytes read per second while the scales are measured, in two passes, over the copy's."""
        matrix = self.values.to(dtype).view(-1, COLUMNS)
        ratio = self.compare(lambda: torch.ops.cgx._measure_scales(matrix), self.copy)[1]
        return ratio * matrix.nbytes / self.values.nbytes

    def ops(self, codec: str) -> list[str]:
        """The public ops at 4 bits, which allocate their result."""

        def quantize() -> torch.Tensor:
            return torch.ops.cgx.quantize(self.values, 4, BLOCK_SIZES[codec], codec, 0)

        def dequantize() -> torch.Tensor:
            return torch.ops.cgx.dequantize(packed, self.values.numel(), torch.float32)

        packed = quantize()
        peers = (self.copy, self.values.clone)
        return [f"{self.compare(op, peer)[1]:.2f}x" for peer in peers for op in (quantize, dequantize)]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(caption: str, *cells: str) -> None:
    print(f"\n{caption}\n")
    print_row(*cells)
    print("|" + "---|" * len(cells))


def verdict(dtype: str, scales: float, encode: float, decode: float) -> str:
    text = f"hadamard, 4 bits, {dtype}: the scales are measured at {scales:.1%} of a device copy; with them, "
    text += f"encode runs at {encode:.1%} and decode at {decode:.1%}."
    if dtype != "float32":
        return text
    outcome = "met" if min(scales, encode, decode) >= GPU_TARGET else "missed"
    return f"{text} The target of {GPU_TARGET:.0%} is {outcome}."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--path", choices=torch.ops.cgx._vector_paths(), help="default: the fastest")
    parser.add_argument("--codecs", nargs="+", choices=BLOCK_SIZES, default=list(BLOCK_SIZES))
    parser.add_argument(
        "--bits", nargs="+", type=int, choices=range(1, 9), help="default: all, or 4 on a GPU"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="default: all, or not float16 on a GPU")
    parser.add_argument("--mebibytes", type=int, help="of float32; default: 64, or 512 on a GPU")
    parser.add_argument("--runs", type=int, default=9)
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if arguments.mebibytes is None:
        arguments.mebibytes = 512 if on_gpu else 64
    arguments.bits = arguments.bits or ([4] if on_gpu else range(1, 9))
    arguments.dtypes = arguments.dtypes or (["float32", "bfloat16"] if on_gpu else list(DTYPES))
    if min(arguments.mebibytes, arguments.runs) < 1:
        parser.error("--mebibytes and --runs must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    benchmark = Benchmark(torch.device(arguments.device), arguments.mebibytes, arguments.runs, arguments.path)
    if benchmark.on_gpu:
        hardware, measure = torch.cuda.get_device_name(), "Bytes read and written"
    else:
        hardware, measure = f"One core, {arguments.path or torch.ops.cgx._vector_path()}", "Values"
    copy_rate, _ = benchmark.compare(benchmark.copy, benchmark.copy)
    print(f"{hardware}: copies {arguments.mebibytes} MiB of float32 at {4 * copy_rate / 1e9:.1f} GB/s.")

    caption = f"{measure} per second over the copy's, and in brackets billions of values per second:"
    print_head(caption, "Codec", "Bits", "Dtype", "Encode", "Decode", "Decode, sum, encode")
    verdicts = []
    for codec, bits, dtype in itertools.product(arguments.codecs, arguments.bits, arguments.dtypes):
        results = benchmark.kernels(codec, bits, DTYPES[dtype])
        print_row(codec, bits, dtype, *(f"{ratio:.2f}x ({rate / 1e9:.2f})" for rate, ratio in results))
        if benchmark.on_gpu and (codec, bits) == ("hadamard", 4):  # the strategy's default
            verdicts.append(
                verdict(dtype, benchmark.scales(DTYPES[dtype]), encode=results[0][1], decode=results[1][1])
            )

    columns = [f"`{op}` over {peer}" for peer in ("the copy", "`clone`") for op in ("quantize", "dequantize")]
    print_head("The ops' speed at 4 bits on float32, with the allocation of the result:", "Codec", *columns)
    for codec in arguments.codecs:
        print_row(codec, *benchmark.ops(codec))
    if verdicts:
        print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
