"""min_ranks: the same processes go on without a lost rank, and take it back."""

import csv
import itertools
import re
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from faults.jobs import QUICK
from quorum.lasting_fit import HELD_OUT, expected_weights, fit
from support.regression import Net, assert_close


def check(job, ranks, **options):
    """Returns the first one's result."""
    results = [job.value(rank) for rank in ranks]
    for result in results:
        assert_close(result["weights"], expected_weights(**options))
    return results[0]


def _fit_with_files(rank, *args):
    saver = ModelCheckpoint(monitor="held_out", save_top_k=-1, filename="{epoch}")
    files = {
        "logger": CSVLogger(".", flush_logs_every_n_steps=1),
        "log_every_n_steps": 1,
        "callbacks": [saver],
    }
    return fit(rank, *args, None, files | {"enable_checkpointing": True, "enable_progress_bar": True})


def check_files(job):
    [folder] = (job.directory / "lightning_logs").iterdir()
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert {float(row["step_"]) for row in rows if row["step_"]} == set(range(1, 19))
    assert sorted(each.name for each in (folder / "checkpoints").iterdir()) == [
        f"epoch={n}.ckpt" for n in range(3)
    ]
    net, saved = Net(), torch.load(folder / "checkpoints" / "epoch=2.ckpt", weights_only=True)
    net.load_state_dict(saved["state_dict"])
    assert_close(net, expected_weights())
    return net


@pytest.mark.smoke
def test_rank_0_is_lost_and_returns(start):
    job = start(_fit_with_files, [2, 1], [(0, "on_before_backward", 3, SIGKILL)], (8, 3), backend=None)
    job.await_marks("dawdling")
    job.restart(0)
    result = check(job, [1, 2, 0])
    assert [size for size, _ in itertools.groupby(result["sizes"])] == [3, 2, 3] and len(
        result["sizes"]
    ) == 18
    assert result["held_out"] == pytest.approx(check_files(job)(torch.tensor(HELD_OUT)).item(), abs=1e-5)
    assert re.search(
        r"lost rank 0 \(node0\)\. The fit goes on at step 3 on 2 of 3 ranks, after \d", job.outcome(1).log
    )
    assert "took back rank 0 (node0)" in job.outcome(0).log
    assert "may then grow from 3 to 4 samples" in job.outcome(0).log


def test_a_frozen_rank_that_wakes_writes_nothing_and_fails(start):
    job = start(
        _fit_with_files, [1, 1, 1], [(0, "on_save_checkpoint", 6, SIGSTOP)], None, backend=None, env=QUICK
    )
    check(job, [1, 2])
    check_files(job)

    def files():
        return {each: each.stat().st_mtime_ns for each in (job.directory / "lightning_logs").rglob("*")}

    before = files()
    job.signal(SIGCONT, 0)
    assert "the others have gone on without rank 0" in job.error(0)
    assert files() == before


def test_a_rank_that_gets_sigterm_leaves_with_143_and_costs_no_step(start):
    fates = [(1, "on_train_batch_start", 3, SIGTERM), (3, "on_validation_start", 12, SIGTERM)]
    job = start(fit, [4], fates, backend=None)
    assert len(check(job, [0, 2])["sizes"]) == 18
    assert [job.outcome(rank).exit_code for rank in (1, 3)] == [143, 143]


def test_an_exception_in_the_program_ends_the_job(start):
    job = start(fit, [3], [(2, "on_before_backward", 4, ValueError("corrupt sample"))], backend=None)
    assert all("corrupt sample" in job.error(rank) for rank in range(3))


@pytest.mark.parametrize(
    ("ranks", "least", "fates", "cause"),
    [
        (3, 3, [(1, "on_after_backward", 4, SIGKILL)], "2 ranks are left, and min_ranks is 3"),
        (2, 1, [(0, "on_after_backward", 4, SIGKILL)], "only 1 of the 2 ranks can be reached"),
        (3, 2, [(rank, "on_train_batch_start", 4, SIGTERM) for rank in range(3)], None),
    ],
    ids=["too few", "half without the first", "all get SIGTERM"],
)
def test_a_fit_that_cannot_go_on_leaves_its_rescue(start, tmp_path, ranks, least, fates, cause):
    strategy = {"min_ranks": least, "rescue_dir": tmp_path}
    job = start(fit, [ranks], fates, None, strategy, backend=None)
    for rank in set(range(ranks)) - {fate[0] for fate in fates if fate[3] == SIGKILL}:
        if cause:
            assert re.search(rf"(?s)rank {fates[0][0]} .* died.*{cause}", job.error(rank))
        else:
            assert job.outcome(rank).exit_code == 143
    assert torch.load(tmp_path / "rescue.ckpt", weights_only=True)["global_step"] in (4, 5)
    assert len(check(start(fit, [ranks], (), None, strategy, backend=None), range(ranks))["sizes"]) <= 14
    assert not list(tmp_path.iterdir())
