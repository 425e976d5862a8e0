from support.slurm import cluster, login  # noqa: F401
