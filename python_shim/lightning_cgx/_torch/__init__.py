"""Adapts torch's models, loaders and metrics. Its private names are used here and nowhere else."""
