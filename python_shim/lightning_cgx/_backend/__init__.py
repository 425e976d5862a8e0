"""Loads the library, and serves torch.distributed its process groups."""
