"""rescue_dir: whatever ends a fit, the next start goes on from its last whole step."""

import os
import random
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from faults.jobs import QUICK
from rescue import rescued_fit
from rescue.rescued_fit import Manual, Struck, fit, steps
from support.mpirun import run_to_end
from support.ranks import free_port
from support.regression import Model, Net, assert_close, listed, plain
from support.slurm import batch
from support.small_fit import QUIET, launch

EXAMPLE = Path(__file__).parents[2] / "examples" / "uneven.py"
SCRIPT = [rescued_fit.__file__]
PATH = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])}


def check_rescue(directory, accumulation=1):
    """Returns the step of the rescue, which is whole and at most one behind the furthest rank."""
    saved, net = torch.load(directory / "rescue" / "rescue.ckpt", weights_only=True), Net()
    net.load_state_dict(saved["state_dict"])
    step = saved["global_step"]
    assert_close(net, plain(steps(accumulation)[:step]))
    assert saved["lr_schedulers"][0]["last_epoch"] == step
    assert step + 1 >= max(int(path.name[5:]) for path in directory.glob("step-*"))
    return step


def check_result(directory, accumulation=1):
    assert_close(torch.load(directory / "weights.pt"), plain(steps(accumulation)))
    assert not list((directory / "rescue").iterdir())


def _fit_until(rank, directory, mishap, options):
    """A mishap is a moment, a step, the ranks that it strikes, and a signal or None for an exception."""

    def strike(*now):
        if mishap and now == mishap[:2] and rank in mishap[2]:
            if mishap[3] is None:
                raise ValueError("corrupt sample")
            workers = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            for process in [*map(int, workers), os.getpid()]:
                os.kill(process, mishap[3])

    fit(directory, strike, **options)


CHAINS = {
    "faults": (
        {},
        [
            (3, ("forward", 2, [0], signal.SIGKILL), [2]),
            (2, ("validation", 6, [1], signal.SIGKILL), [6]),
            (3, ("end", 9, [0], signal.SIGSTOP), [9]),
            (2, ("optimizer", 13, [1], None), [13, 14]),
            (1, ("forward", 16, [0], signal.SIGTERM), [17]),
        ],
    ),
    "accumulation and workers": (
        {"accumulate_grad_batches": 2, "workers": 1},
        [
            (2, ("backward", 1, [1], signal.SIGKILL), [1]),
            (3, ("forward", 4, [0, 1, 2], signal.SIGTERM), [4, 5]),
        ],
    ),
    "manual optimization": ({"model": Manual}, [(2, ("between", 8, [0], signal.SIGKILL), [7])]),
}


@pytest.mark.parametrize(("options", "attempts"), CHAINS.values(), ids=CHAINS)
def test_each_start_goes_on_from_the_last_whole_step_on_however_many_ranks(
    start, tmp_path, options, attempts
):
    accumulation = options.get("accumulate_grad_batches", 1)
    for ranks, mishap, expected in attempts:
        job = start(_fit_until, [1] * ranks, tmp_path, mishap, options, backend=None, env=QUICK)
        for rank in range(ranks):
            if rank not in mishap[2] or mishap[3] != signal.SIGSTOP:
                job.outcome(rank)
        assert (step := check_rescue(tmp_path, accumulation)) in expected, mishap
    job = start(_fit_until, [2], tmp_path, None, options, backend=None)
    job.values()
    assert f"going on from the rescue {tmp_path}/rescue/rescue.ckpt, at step {step} " in job.outcome(0).log
    check_result(tmp_path, accumulation)


def _fit_until_killed(rank, directory, victim, number, batches, delay):
    def strike(moment, _step):
        nonlocal batches
        time.sleep(0.001)  # so that the timer may strike anywhere
        batches -= moment == "forward"
        if rank == victim and moment == "forward" and batches == 0:
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    sys.setswitchinterval(1e-5)
    fit(directory, strike)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_kills_at_random_moments_change_no_result(start, tmp_path, seed):
    draw, step, kills = random.Random(seed), 0, 0
    while step < len(steps()) - 10:
        ranks = draw.choice([2, 3])
        number = draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        blow = draw.randrange(ranks), number, draw.choice([2, 3]), draw.uniform(0, 0.02)
        job = start(_fit_until_killed, [ranks - 1, 1], tmp_path, *blow, backend=None)
        for rank in range(ranks):
            job.outcome(rank)
        previous, step, kills = step, check_rescue(tmp_path), kills + 1
        assert step > previous
    start(_fit_until, [2], tmp_path, None, {}, backend=None).values()
    check_result(tmp_path)
    assert kills > 1


def _fit_in_own_directory(rank, directories, mishap):
    _fit_until(rank, directories[rank], mishap, {})


@pytest.mark.smoke
def test_hosts_need_not_share_the_directory(start, tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    for each in directories:
        each.mkdir()
    job = start(_fit_in_own_directory, [1, 1], directories, ("forward", 8, [0], signal.SIGKILL), backend=None)
    assert "saved step 8 in the rescue" in job.outcome(1).log
    job = start(_fit_in_own_directory, [1, 1], directories, None, backend=None)
    job.values()
    assert "at step 8 " in job.outcome(0).log
    check_result(directories[0])
    assert not list((directories[1] / "rescue").iterdir())


def _fail_at(step):
    def strike(*now):
        if now == ("forward", step):
            raise ZeroDivisionError

    return strike


def _variant(name, **members):
    return type(name, (Struck,), members)


def _widen(model, *arguments):
    Struck.__init__(model, *arguments)
    model.layers[0], model.layers[2] = torch.nn.Linear(6, 8), torch.nn.Linear(8, 1)


def _optimized_by(kind, *arguments, **options):
    return _variant(
        "Struck", configure_optimizers=lambda self: kind(self.parameters(), *arguments, **options)
    )


def _refuse_strangers(_rank, directory):
    with pytest.raises(ZeroDivisionError):
        fit(directory, _fail_at(8))
    path = directory / "rescue" / "rescue.ckpt"
    saved = path.read_bytes()
    for options, message in [
        ({"model": _variant("Other")}, "the model is Struck there and Other here"),
        ({"model": _variant("Struck", __init__=_widen)}, r"layers.0.bias is \[16\] there and \[8\] here"),
        ({"model": _optimized_by(torch.optim.Adam)}, "the optimizer is SGD there and Adam here"),
        ({"model": _optimized_by(torch.optim.SGD, lr=0.5)}, r"the learning rate is 0\.1 there and 0\.5 here"),
        ({"size": 8}, "global_batch_size is 7 there and 8 here"),
        ({"samples": 41}, "the dataset's size is 40 there and 41 here"),
        ({"model": _optimized_by(ZeroRedundancyOptimizer, torch.optim.SGD)}, "with ZeroRedundancyOptimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(directory, **options)
        assert path.read_bytes() == saved

    checkpoint = torch.load(path)
    entry = checkpoint.pop("lightning_cgx_rescue")
    for write, message in [
        (
            lambda: torch.save({**checkpoint, "lightning_cgx_rescue": entry | {"version": 3}}, path),
            "version 3",
        ),
        (lambda: torch.save(checkpoint, path), "is not a rescue"),
        (lambda: path.write_bytes(saved[:500]), "cannot be read"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            fit(directory)
        assert path.exists()
    with pytest.raises(ValueError, match=r"rescue_dir=.* cannot be used"):
        fit(path)
    path.write_bytes(saved)


def _resume_as_a_checkpoint(_rank, path):
    trainer = pl.Trainer(max_steps=9, **QUIET)
    trainer.fit(model := Model(), listed([[0]] * 6), ckpt_path=path)
    return len(model.seen)


def test_a_rescue_of_another_model_or_run_is_refused_and_kept_and_is_an_ordinary_checkpoint(tmp_path):
    launch(_refuse_strangers, 1, tmp_path)
    assert launch(_resume_as_a_checkpoint, 1, tmp_path / "rescue" / "rescue.ckpt") == [1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP", "SIGTERM"])
def test_torchrun_with_a_range_of_nodes_goes_on_without_a_lost_one(tmp_path, name):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    patience = "--rdzv-conf=last_call_timeout=4,keep_alive_interval=2,keep_alive_max_attempt=3"
    variables = {**os.environ, **PATH, "CGX_LIVENESS_TIMEOUT": "5", "MISHAP": name}
    lost = subprocess.Popen([*command, f"{patience},is_host=0", *SCRIPT, tmp_path], env=variables)
    try:
        done = run_to_end(
            [*command, f"{patience},is_host=1", *SCRIPT, tmp_path], env=variables | {"MISHAP": ""}
        )
    finally:
        lost.kill()
        lost.wait(30)
        if name == "SIGSTOP" and (tmp_path / "struck").exists():
            os.kill(int((tmp_path / "struck").read_text()), signal.SIGKILL)
    assert done.returncode == 0 and "on 1 ranks where there were 2" in done.stderr, done.stderr
    check_result(tmp_path)


@pytest.mark.slow
def test_the_example_starts_its_own_processes_loses_one_and_ends_as_an_unbroken_run(tmp_path):
    def run(*options):
        return run_to_end([sys.executable, EXAMPLE, "--devices", *options], cwd=tmp_path)

    broken, resumed, unbroken = run(2, "--lose-a-rank"), run(3), run(1)
    assert broken.returncode == 1 and "saved step 25 in the rescue" in broken.stderr, broken.stderr
    assert "at step 25 in epoch 1, on 3 ranks where there were 2" in resumed.stderr, resumed.stderr
    losses = [float(each.stdout.rpartition("held-out loss:")[2]) for each in (resumed, unbroken)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)


@pytest.mark.slow
def test_slurm_requeues_from_the_rescue(login, tmp_path):
    script = shlex.join(["srun", "env", f"PYTHONPATH={PATH['PYTHONPATH']}", sys.executable, *SCRIPT, "."])
    done = login(batch("-w node1,node2 -n2 --open-mode=append", script))
    assert "going on from the rescue" in done.stderr, done.stderr
    check_result(tmp_path)
