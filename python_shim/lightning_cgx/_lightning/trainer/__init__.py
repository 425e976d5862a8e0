"""Turns the hooks of a Trainer into the events of a step, and resumes its fits."""
