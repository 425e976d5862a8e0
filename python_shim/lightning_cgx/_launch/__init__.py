"""Finds out where a process stands in its job. Nothing here imports Lightning."""
