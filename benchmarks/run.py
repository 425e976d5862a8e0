"""Measures all-reduce and training speed on simulated hosts, and rewrites docs/performance.md.

Needs user namespaces, Open MPI, vde2, and a machine that does nothing else.
"""

import argparse
import math
import os
import statistics
from functools import partial

from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from wire import page
from wire.launch import run_program, time_all_reduce, time_calls, time_training
from wire.model import Cluster, Model
from wire.page import byte_count, label, link, milliseconds, table

BUCKET = 25 << 20
LARGEST = 256 << 20
TENTH_OF_LARGEST = LARGEST // 40 * 4
SIZES = [4, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, TENTH_OF_LARGEST, LARGEST]
ROUND_TRIP_MS = 50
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


def download_distilgpt2() -> None:
    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])


def distilgpt2() -> str:
    download_distilgpt2()
    results = {tokens: time_training(1000, "distilgpt2", TRAINERS, tokens) for tokens in [128, 256]}
    rows = [
        [tokens, *(f"{step:.2f} s ({step / steps['none']:.2f}x)" for step in steps.values())]
        for tokens, steps in results.items()
    ]
    return table(["Tokens a rank", *map(label, TRAINERS)], rows)


def long_links() -> str:
    rows = []
    calls = time_all_reduce(100, "1,1", ["gloo", "exact", "cgx4"], [4, 1 << 20], ROUND_TRIP_MS)
    rows.append(["Exact all-reduce of 4 B", calls[4]["gloo"], calls[4]["exact"]])
    rows.append(["All-reduce of 1 MiB", calls[1 << 20]["gloo"], calls[1 << 20]["cgx4"]])
    for name, mbit, options in [
        ("Trainer step, 1 MiB of gradients", 100, []),
        ("The same at 1 Gbit/s", 1000, []),
        ("At 1 Gbit/s, with BatchNorm and a synced metric", 1000, ["--logs"]),
    ]:
        run = partial(run_program, "time_trainer.py", mbit, *options, round_trip_ms=ROUND_TRIP_MS)
        rows.append([name, *(run("--contender", each) for each in ["ddp", "cgx4"])])
    return table(
        ["", "Gloo, stock DDP", "cgx", "Against stock"],
        [
            [name, milliseconds(stock), milliseconds(ours), f"{stock / ours:.2f}x"]
            for name, stock, ours in rows
        ],
    )


def auto_bits() -> str:
    fixed, rows = [f"cgx{bits}" for bits in (32, 8, 4, 3, 2)], []
    for mbit in [None, 10_000, 1000, 100]:
        steps = time_training(mbit, "small", ["ddp", *fixed, "cgxauto"])
        chosen, against = steps.pop("chosen"), steps["cgxauto"] / min(steps[each] for each in fixed)
        rows.append([link(mbit), *map(milliseconds, steps.values()), chosen, f"{against:.2f}x"])
    bits = [f"{each.removeprefix('cgx')} bits" for each in fixed]
    return table(["Link", "stock DDP", *bits, "auto", "Its choice", "Over the best fixed"], rows)


def sync_every() -> str:
    apart, saving, alone = run_program("time_sync_every.py", 20, round_trip_ms=ROUND_TRIP_MS)
    rows = [[milliseconds(alone), milliseconds(apart), f"**{apart / alone:.2f}x**", f"{saving:.0f}x"]]
    return table(["No communication", "`sync_every=32`", "Ratio", "Fewer bytes"], rows)


def sharded() -> str:
    download_distilgpt2()
    rows = []
    for model, name, mbit, steps in [
        ("small", "The small GPT", 30, 6),
        ("distilgpt2", "distilgpt2", 1000, 2),
    ]:
        run = partial(
            run_program, "time_sharded.py", mbit, "--model", model, "--steps", str(steps), layout="2,2"
        )
        (stock_step, stock_bytes, stock_peak), (step, sent, peak) = run("--stock"), run()
        rows.append(
            [
                name,
                link(mbit),
                f"{stock_step:.2f} s, {step:.2f} s (**{stock_step / step:.1f}x**)",
                f"**{stock_bytes / sent:.1f}x**",
                f"{stock_peak >> 10} MiB, {peak >> 10} MiB ({100 * (peak / stock_peak - 1):+.1f} %)",
            ]
        )
    return table(["Model", "Link", "Step: stock, cgx", "Fewer bytes", "Peak memory: stock, cgx"], rows)


def slow_rank() -> str:
    equal, balanced = run_program("time_balance.py", 1000)
    before, after = statistics.median(equal), statistics.median(balanced[20:])
    settled = next(step for step, seconds in enumerate(balanced, 1) if seconds < 1.1 * after)
    return table(
        ["Equal shares", "`balance=True`", "Gain", "First step within 10 % of that"],
        [[milliseconds(before), milliseconds(after), f"**{before / after:.2f}x**", settled]],
    )


def drift_check() -> str:
    download_distilgpt2()
    rows = []
    for model, name in [("small", "The small GPT"), ("distilgpt2", "distilgpt2")]:
        step, comparison, otherwise = run_program("time_drift_check.py", 10_000, "--model", model)
        # The first thousand steps have ten comparisons.
        shares = [f"{100 * (otherwise + comparison * rate) / step:.2f} %" for rate in (10 / 1000, 1 / 512)]
        rows.append([name, milliseconds(step), milliseconds(comparison), *shares])
    return table(["Model", "A step", "A comparison", "Cost over the first 1,000 steps", "Later"], rows)


def small_calls() -> str:
    results = time_calls(["1x2", "2x1"]) | time_calls(["1x64", "8x8", "64x1"], "--rounds", 5)
    descriptors = {layout: figures.pop("descriptors") for layout, figures in results.items()}
    rows = [
        [
            f"`{call}`",
            *(
                f"{milliseconds(each[call]['checked'])} ({each[call]['gloo'] / each[call]['checked']:.1f}x)"
                for each in results.values()
            ),
        ]
        for call in results["1x2"]
    ]
    rows.append(
        ["Descriptors (Gloo's)", *(f"{each['checked']} ({each['gloo']})" for each in descriptors.values())]
    )
    return table(["Hosts x ranks", *results], rows)


def scaling() -> str:
    cores = len(os.sched_getaffinity(0))

    def measured(cluster: Cluster, size: int) -> tuple[float, float]:
        """Gloo's seconds and ours, which are exact for one value and at 4 bits otherwise."""
        if cluster.mbit < math.inf:
            layout = ",".join([str(cluster.ranks_per_host)] * cluster.hosts)
            seconds = time_all_reduce(int(cluster.mbit), layout, ["gloo", "cgx4"], [size])[size]
            return seconds["gloo"], seconds["cgx4"]
        layout = f"{cluster.hosts}x{cluster.ranks_per_host}"
        call = "dist.all_reduce" if size == 4 else "lightning_cgx.all_reduce"
        options = ["--only", call, "--bytes", size, "--rounds", 7, "--calls", 200 if size == 4 else 1]
        seconds = time_calls([layout], *options)[layout][call]
        return seconds["gloo"], seconds["checked"]

    many = Cluster(64, cores=cores)
    gloo_ring, agreement = measured(many, 4)
    a_block_each = many.ranks << 10
    exchange = measured(many, a_block_each)[1] - agreement
    model = Model(
        seconds_per_byte=measured(Cluster(2), BUCKET)[1] / BUCKET,
        seconds_per_message=exchange * min(1, cores / many.ranks) / many.data_messages(a_block_each),
        seconds_per_control_message=agreement * cores / many.control_messages,
        seconds_per_gloo_step=gloo_ring / (2 * (many.ranks - 1)),
    )

    def predicted(cluster: Cluster, size: int) -> tuple[float, float]:
        return model.gloo(cluster, size), model.agreement(cluster) if size == 4 else model.cgx(cluster, size)

    checks = []
    for hosts, ranks, size, mbit in [
        (2, 1, BUCKET, 1000),
        (8, 1, BUCKET, 1000),
        (32, 1, BUCKET, math.inf),
        (8, 8, 4 << 20, math.inf),
        (16, 8, 4, math.inf),
    ]:
        cluster = Cluster(hosts, ranks, mbit, cores=cores)
        times = [milliseconds(each(cluster, size)[1]) for each in (measured, predicted)]
        checks.append(
            [f"{hosts}x{ranks}", byte_count(size), link(mbit) if mbit < math.inf else "no limit", *times]
        )

    predictions = []
    for hosts, ranks in [(8, 1), (32, 1), (128, 1), (512, 1), (1024, 1), (128, 8)]:
        row: list[object] = [f"{hosts}x{ranks}", Cluster(hosts, ranks).busiest_branches]
        for size, mbit in [(4, 1000), (BUCKET, 1000), (BUCKET, 10_000)]:
            gloo, ours = predicted(Cluster(hosts, ranks, mbit, latency=50e-6), size)
            row.append(f"{milliseconds(ours)} ({gloo / ours:.1f}x)")
        predictions.append(row)
    return "\n\n".join(
        [
            f"Measured costs: {model.seconds_per_byte * 1e9:.2f} ns a byte, "
            f"{model.seconds_per_message * 1e6:.0f} µs a message of data, "
            f"{model.seconds_per_control_message * 1e6:.0f} µs a control message, and "
            f"{model.seconds_per_gloo_step * 1e6:.0f} µs a step of Gloo's ring.\n"
            "The model against other measurements, where all ranks share this machine's cores:",
            table(["Hosts x ranks", "Size", "Link", "cgx", "Model"], checks),
            "Predicted, not measured: our time with one core a rank, and in brackets Gloo's over ours.",
            table(
                [
                    "Hosts x ranks",
                    "Most control messages a rank",
                    "4 B, exact",
                    "25 MiB, 1 Gbit/s",
                    "25 MiB, 10 Gbit/s",
                ],
                predictions,
            ),
        ]
    )


def main() -> None:
    sections = {
        section.__name__: section
        for section in [
            bucket,
            sizes,
            rates,
            distilgpt2,
            long_links,
            auto_bits,
            sync_every,
            sharded,
            slow_rank,
            drift_check,
            small_calls,
            scaling,
        ]
    }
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
