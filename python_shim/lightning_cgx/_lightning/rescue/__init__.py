"""Saves the last whole step of a fit, for rescue_dir and min_ranks."""
