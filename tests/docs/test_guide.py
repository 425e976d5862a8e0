"""The program of docs/guide.md, with each of the strategies that the page gives it."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from support.mpirun import run_to_end
from support.slurm import batch

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "guide.md").read_text()
PROGRAM, *STRATEGIES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
PLAIN = "strategy = CgxStrategy()\n"
RESCUED = next(each for each in STRATEGIES if "rescue_dir" in each)
ON_CPUS = {"CUDA_VISIBLE_DEVICES": ""}
UNTRAINED_LOSS = 2.77  # of a guess among 16 classes


def _follow(rank, strategy, directory, last_step=None):
    """Returns the held-out loss. Rank 1 is killed after `last_step`."""
    names = {"__name__": "__main__"}

    def strike(*_):
        if rank == 1 and names["trainer"].global_step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(directory)
    register_optimizer_step_post_hook(strike)
    assert PLAIN in PROGRAM
    exec(PROGRAM.replace(PLAIN, strategy), names)
    return names["trainer"].callback_metrics["held_out"].item()


@pytest.mark.slow
def test_the_program_runs_by_itself(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    done = run_to_end([sys.executable, "train.py"], env=ON_CPUS, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.rpartition("held-out loss:")[2]) < UNTRAINED_LOSS / 3


@pytest.mark.slow
def test_on_two_hosts_it_learns_and_prints_the_summary_of_the_page(start, tmp_path):
    job = start(_follow, [1, 1], PLAIN, tmp_path, backend=None, env=ON_CPUS)
    assert max(job.values()) < UNTRAINED_LOSS / 3
    assert re.search(r"```\n(cgx: each step's.*?)```", PAGE, re.DOTALL)[1] in job.outcome(0).log


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [each for each in STRATEGIES if each != RESCUED], ids=str.strip)
def test_it_learns_with_each_strategy(start, tmp_path, strategy):
    job = start(_follow, [1, 1], strategy, tmp_path, backend=None, env=ON_CPUS)
    assert max(job.values()) < UNTRAINED_LOSS / 3


@pytest.mark.slow
def test_it_goes_on_after_a_lost_host_as_the_page_says(start, tmp_path):
    job = start(_follow, [1, 1], RESCUED, tmp_path, 99, backend=None, env=ON_CPUS)
    assert "rank 1 (node1) died" in job.error(0)
    job = start(_follow, [2, 1], RESCUED, tmp_path, backend=None, env=ON_CPUS)
    assert max(job.values()) < UNTRAINED_LOSS / 3
    assert re.search(r"/data/run(/rescue.*)", PAGE)[1] in job.outcome(0).log


# Slurm refuses a job that is released in the very second of its requeue: "Job credential revoked".
PATIENT = 'scontrol() { sleep 2; command scontrol "$@"; }; '
STRIKE = """
import os
from torch.optim.optimizer import register_optimizer_step_post_hook

def strike(*_):
    if trainer.global_rank == 1 and trainer.global_step == 20 and "SLURM_RESTART_COUNT" not in os.environ:
        os.kill(os.getpid(), {})

register_optimizer_step_post_hook(strike)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP", "SIGTERM"])
def test_the_job_script_for_slurm_restarts_it(login, tmp_path, name):
    script = re.search(r"### Slurm\n+```sh\n(.*?)```", (DOCS / "checkpoints.md").read_text(), re.DOTALL)[1]
    options = " ".join(each for each in re.findall(r"#SBATCH (.*)", script) if "per-node" not in each)
    python = f"env CUDA_VISIBLE_DEVICES= CGX_LIVENESS_TIMEOUT=5 {shlex.quote(sys.executable)}"
    (tmp_path / "train.py").write_text(
        STRIKE.format(signal.Signals[name].value) + PROGRAM.replace(PLAIN, RESCUED)
    )
    options += " --ntasks=2 --output=/dev/null --error=slurm-%j.out"  # Slurm cuts a progress bar's characters
    done = login(PATIENT + batch(options, script.replace("python", python)))
    assert re.search(r"going on from the rescue .*, at step 2[0-2] ", done.stderr), done.stderr
    assert "`max_epochs=3` reached" in done.stderr
