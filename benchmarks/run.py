"""Measures all-reduce and training speed on simulated hosts, and rewrites docs/performance.md.

Needs user namespaces, Open MPI, and a machine that does nothing else.
"""

import argparse
import dataclasses
import os

from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from wire import page
from wire.launch import time_all_reduce, time_training
from wire.model import Model
from wire.page import byte_count, label, link, milliseconds, table

BUCKET = 25 << 20
LARGEST = 256 << 20
TENTH_OF_LARGEST = LARGEST // 40 * 4
SIZES = [4, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, TENTH_OF_LARGEST, LARGEST]
TRAINERS = ["cgx4", "none", "ddp", "bf16", "powersgd"]


def bucket() -> str:
    rows = []
    for mbit, layout, widths in [
        (1000, "1,1", [4, 2]),
        (1000, "2,2", [4]),
        (1000, "3,1", [4]),
        (10_000, "1,1", [4]),
        (None, "2", [32, 4]),
    ]:
        contenders = ["gloo", "mpi", *(f"cgx{bits}" for bits in widths)]
        seconds = time_all_reduce(mbit, layout, contenders, [BUCKET])[BUCKET]
        for bits in widths:
            gloo, mpi, ours = seconds["gloo"], seconds["mpi"], seconds[f"cgx{bits}"]
            times = map(milliseconds, [gloo, mpi, ours])
            rows.append([link(mbit), layout, bits, *times, f"**{gloo / ours:.1f}x**", f"{mpi / ours:.1f}x"])
    header = ["Link", "Ranks per host", "Bits", "Gloo", "Open MPI", "cgx", "Against Gloo", "Against Open MPI"]
    return table(header, rows)


def sizes() -> str:
    results = {
        mbit: time_all_reduce(mbit, layout, ["gloo", "mpi", "cgx32", "cgx4"], SIZES)
        for mbit, layout in [(1000, "1,1"), (10_000, "1,1"), (None, "2")]
    }
    figure = Figure(figsize=(12, 3.8))
    for axes, (mbit, series) in zip(figure.subplots(1, 3, sharey=True), results.items(), strict=True):
        page.draw(axes, series)
        axes.set(xscale="log", yscale="log", title=link(mbit), xlabel="bytes of float32")
    figure.axes[0].set_ylabel("seconds")
    page.save(figure, "time-against-size")

    columns = results.values()
    rows = [
        [byte_count(size), *(f"{each[size]['gloo'] / each[size]['cgx4']:.1f}x" for each in columns)]
        for size in SIZES
    ]
    growth = [f"{each[LARGEST]['cgx4'] / each[TENTH_OF_LARGEST]['cgx4']:.1f}x" for each in columns]
    rows.append(["Time for ten times the size (last two rows)", *growth])
    return table(["Size", *map(link, results)], rows)


def rates() -> str:
    results = {mbit: time_training(mbit, "small", TRAINERS) for mbit in [300, 1000, 3000, 10_000]}
    figure = Figure(figsize=(6.5, 3.8))
    axes = figure.subplots()
    page.draw(axes, {mbit: {name: 1 / step for name, step in each.items()} for mbit, each in results.items()})
    axes.set(xscale="log", xlabel="link rate, Mbit/s", ylabel="steps per second", ylim=(0, None))
    page.save(figure, "speed-against-rate")
    rows = [[link(mbit), *map(milliseconds, each.values())] for mbit, each in results.items()]
    return table(["Link", *map(label, TRAINERS)], rows)


def distilgpt2() -> str:
    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    results = {tokens: time_training(1000, "distilgpt2", TRAINERS, tokens) for tokens in [128, 256]}
    rows = [
        [tokens, *(f"{step:.2f} s ({step / steps['none']:.2f}x)" for step in steps.values())]
        for tokens, steps in results.items()
    ]
    return table(["Tokens a rank", *map(label, TRAINERS)], rows)


def scaling() -> str:
    cores = len(os.sched_getaffinity(0))

    def hosts_of(count: int) -> str:
        return ",".join("1" * count)

    unthrottled = time_all_reduce(None, hosts_of(2), ["cgx4"], [BUCKET])[BUCKET]["cgx4"]
    small = time_all_reduce(None, hosts_of(8), ["cgx4"], [16 << 10])[16 << 10]["cgx4"]
    model = Model(unthrottled / BUCKET, small * min(1, cores / 8) / 14, latency=50e-6)

    checks = []
    for hosts, size, mbit in [(2, BUCKET, 1000), (4, BUCKET, 1000), (8, BUCKET, 1000), (8, 4 << 20, 100)]:
        measured = time_all_reduce(mbit, hosts_of(hosts), ["gloo", "cgx4"], [size])[size]
        here = dataclasses.replace(model, cores_per_rank=min(1, cores / hosts))
        times = [
            measured["gloo"],
            here.gloo(hosts, size, mbit),
            measured["cgx4"],
            here.cgx(hosts, size, mbit),
        ]
        checks.append([hosts, byte_count(size), link(mbit), *map(milliseconds, times)])

    links = [1000, 10_000]
    predictions = [
        [
            hosts,
            *(f"{model.gloo(hosts, BUCKET, mbit) / model.cgx(hosts, BUCKET, mbit):.1f}x" for mbit in links),
        ]
        for hosts in [8, 32, 128, 512, 1024]
    ]
    return "\n\n".join(
        [
            f"Measured costs: {model.seconds_per_byte * 1e9:.2f} ns a byte and "
            f"{model.seconds_per_message * 1e6:.0f} µs a message. The model against other measurements:",
            table(["Hosts", "Size", "Link", "Gloo", "Gloo, model", "cgx", "cgx, model"], checks),
            "Predicted, not measured: Gloo's time over ours for 25 MiB at 4 bits, with one core a host.",
            table(["Hosts", *map(link, links)], predictions),
        ]
    )


def main() -> None:
    sections = {section.__name__: section for section in [bucket, sizes, rates, distilgpt2, scaling]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=sections, default=sections, help="the sections to measure"
    )
    for name in parser.parse_args().only:
        text = sections[name]()
        print(f"{name}\n\n{text}\n", flush=True)
        page.replace_section(name, text)


if __name__ == "__main__":
    main()
