from faults.jobs import start  # noqa: F401
from support.slurm import cluster, login  # noqa: F401
