"""Where a step's time goes. Delays are planted, and long enough to stand out on a machine under load."""

import json
import os
import re
import shutil
import sys
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger

from lightning_cgx import CgxStrategy, fabric
from support.requirements import require
from support.small_fit import QUIET, launch
from support.timing import DELAY, Delayed, listen, on_a_slow_link

PARTS = ("data", "compute", "link", "wait")


def fit(model, steps, **arguments):
    """Returns the statistics, and what was printed."""
    heard, strategy = listen(), CgxStrategy(**arguments)
    options = {"max_steps": steps, "val_check_interval": 5, "num_sanity_val_steps": 0}
    pl.Trainer(strategy=strategy, **QUIET, **options).fit(model)
    return strategy.stats(), heard()


def assert_split(ranks, *expected):
    """Each rank's planted delays, in the order of PARTS. What a step takes without them counts as compute."""
    step = sum(ranks[0][f"{part}_seconds"] for part in PARTS)
    for rank, (own, delays) in enumerate(zip(ranks, expected, strict=True)):
        assert own["rank"] == rank and own["host"]
        assert [own[f"{part}_seconds"] for part in PARTS] == pytest.approx(delays, abs=0.1 * step), ranks


def plant_delays(rank):
    slow_loader = fit(Delayed(data=2 * DELAY * rank, buffers=4), 8)
    slow_first = fit(Delayed(data=DELAY / 2, compute=DELAY * (2 - 2 * rank)), 24)
    one_after_the_other = fit(Delayed(DELAY * (1 - rank), DELAY * rank, buffers=4), 8)
    return slow_loader, slow_first, one_after_the_other


@pytest.mark.slow
def test_planted_delays_show_where_they_are_and_the_slow_rank_is_named():
    first, second = launch(plant_delays, 2)
    assert [stats for stats, _ in first] == [stats for stats, _ in second]
    (slow_loader, advice), (slow_first, output), (both, _) = first
    assert_split(slow_loader["ranks"], [0, 0, 0, 2 * DELAY], [2 * DELAY, 0, 0, 0])
    assert re.search(
        r"slowest: rank 1 \(.*\n.*estimate.*\n  most worth trying: give the loader of rank 1", advice
    )
    assert_split(slow_first["ranks"], [DELAY / 2, 2 * DELAY, 0, 0], [DELAY / 2, 0, 0, 2 * DELAY])
    assert re.search(r"(?s)keep waiting for rank 0 \(.*balance=True.*cgx: a step took", output)
    assert_split(both["ranks"], [DELAY, 0, 0, DELAY], [0, DELAY, 0, DELAY])


def count_buffers(_rank):
    return fit(Delayed(buffers=5000), 3), fit(Delayed(buffers=5000), 3, broadcast_buffers=False)


def test_buffers_are_counted_and_named_when_they_cost_more_than_gradients():
    (sent, output), (kept, quiet) = launch(count_buffers, 2)[0]
    assert [sent[key] - kept[key] for key in ("raw_bytes", "sent_bytes")] == [3 * 20_000] * 2
    assert "and 20 kB of buffers" in output and "broadcast_buffers=False" in output and "buffers" not in quiet


def train_with_fabric(rank, directory):
    logger = CSVLogger(directory, version=0)
    runner = Fabric(accelerator="cpu", strategy=fabric.CgxStrategy(), loggers=logger)
    runner.launch()
    module = Delayed(data=2 * DELAY * (1 - rank))
    model, optimizer = runner.setup(module, module.configure_optimizers())
    loader, held_out = runner.setup_dataloaders(module.train_dataloader(), module.val_dataloader())
    with torch.profiler.profile() as profile:
        for _, batch in zip(range(10), loader, strict=False):
            runner.backward(model(batch))
            optimizer.step()
            with torch.no_grad():
                for _ in held_out:
                    time.sleep(DELAY / 2)
    logger.save()
    return runner.strategy.stats()["ranks"], {each.name for each in profile.events()}


def test_fabric_has_the_account_too_and_tells_its_loggers_and_the_profiler(tmp_path):
    ranks, ranges = launch(train_with_fabric, 2, tmp_path)[0]
    assert_split(ranks, [2 * DELAY, 0, 0, 0], [0, 0, 0, 2 * DELAY])
    assert {"cgx:bucket", "cgx:all_reduce"} <= ranges
    header, row = (line.split(",") for line in next(tmp_path.rglob("metrics.csv")).read_text().split())
    logged = dict(zip(header, map(float, row), strict=True))
    assert (logged["step"], logged["cgx/slowest_rank"]) == (9, 0)
    assert logged["cgx/straggler_seconds"] == pytest.approx(DELAY, rel=0.2)
    assert logged["cgx/wait_seconds"] < DELAY / 2  # rank 0 is the one that is waited for
    assert logged["cgx/link_seconds"] < DELAY / 4 and logged["cgx/compression_ratio"] > 3


@pytest.mark.slow
def test_a_slow_link_is_told_from_a_slow_rank():
    [(stats, output)] = json.loads(
        on_a_slow_link("40mbit", "1,1", __file__, str(2 * DELAY), '[{"bits": 32}]')
    )
    link = 4 * 1024 * 1025 * 8 / 40e6
    assert_split(stats["ranks"], [0, 0, link, 2 * DELAY], [0, 2 * DELAY, link, 0])
    assert 'most worth trying: pass bits="auto"' in output


def seconds_in(output, pattern):
    found = re.search(pattern.format(r"([\d.]+) (m?s)"), output)
    assert found, output
    return float(found[1]) / (1000 if found[2] == "ms" else 1)


@pytest.mark.slow
def test_the_estimate_does_not_take_a_long_links_latency_for_its_rate():
    require(shutil.which("vde_switch") and shutil.which("wirefilter"), "vde-switch and vde-wirefilter")
    settings = json.dumps([{"bits": 32}, {}, {"sync_every": 4, "sync_warmup": 0, "steps": 13}])
    results = json.loads(on_a_slow_link("40mbit", "1,1", __file__, "0", settings, ROUND_TRIP_MS="50"))
    exact, *others = (output for _, output in results)
    for output in others:
        saved = seconds_in(exact, "a step took {}") - seconds_in(output, "a step took {}")
        assert seconds_in(output, "{} a step saved") == pytest.approx(saved, rel=0.5), output
        assert "bits=32" not in output


@pytest.mark.slow
def test_doctor_names_the_slowest_link():
    throttle = "[ $RANK != 1 ] || tc qdisc replace dev eth0 root tbf rate 100mbit burst 64k latency 20ms"
    doctor = f"import os; os.system('{throttle}'); from lightning_cgx.__main__ import main; main()"
    output = on_a_slow_link("1gbit", "1,1,1", "-c", doctor, "doctor", "--bandwidth")
    rate = re.search(
        r"slowest link is from node1 to node[02]: ([\d.]+) Gbit/s .* round trip of [\d.]+ ms", output
    )
    assert rate and float(rate[1]) == pytest.approx(0.1, rel=0.4), output


if __name__ == "__main__":
    own = int(os.environ["RANK"])
    delay, settings = map(json.loads, sys.argv[1:])
    results = [fit(Delayed(compute=delay * own, width=1024), **{"steps": 6, **each}) for each in settings]
    print(json.dumps(results) if own == 0 else "", end="")
