"""Turns what a Fabric program does in its own loop into the events of a step."""
