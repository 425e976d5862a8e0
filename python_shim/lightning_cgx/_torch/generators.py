"""The states of the random generators that a rank's steps and loaders draw from, as plain values."""

import random
from collections.abc import Iterable

import numpy
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_cgx._formats import GeneratorStates as States


class Generators:
    def __init__(self, device: torch.device, own: Iterable[torch.Generator] = ()) -> None:
        """`own` are those that the program has given to its loaders and samplers."""
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._torch = {"torch": torch.default_generator, **{f"own {n}": each for n, each in enumerate(own)}}
        self._latest: States = {}

    def save(self) -> States:
        """A state that has not changed is the same object as before, so a caller need not pack it again."""
        states: States = {name: each.get_state().numpy().tobytes() for name, each in self._torch.items()}
        states |= {"python": random.getstate(), "numpy": _state_of_numpy()}
        if self._module and hasattr(self._module, "get_rng_state"):
            states[self._device.type] = self._module.get_rng_state(self._device).numpy().tobytes()
        old = self._latest
        self._latest = {name: old[name] if each == old.get(name) else each for name, each in states.items()}
        return self._latest

    def restore(self, states: States | None) -> None:
        if not states:
            return
        for name in self._torch.keys() & states.keys():
            self._torch[name].set_state(_tensor_of(states[name]))
        random.setstate(states["python"])
        state = states["numpy"]
        if isinstance(state, tuple):
            state = state[0], numpy.frombuffer(state[1], numpy.uint32), *state[2:]
        numpy.random.set_state(state)
        if self._module and self._device.type in states:
            self._module.set_rng_state(_tensor_of(states[self._device.type]), self._device)


def _state_of_numpy() -> object:
    """The usual generator's has the form of NumPy's tuple, with its words as bytes."""
    state = numpy.random.get_state(legacy=False)
    if (name := state["bit_generator"]) != "MT19937":  # a program has called set_bit_generator
        return apply_to_collection(state, numpy.ndarray, numpy.ndarray.tolist)
    return name, state["state"]["key"].tobytes(), state["state"]["pos"], state["has_gauss"], state["gauss"]


def _tensor_of(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
