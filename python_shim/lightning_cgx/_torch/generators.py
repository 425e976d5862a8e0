"""The states of the random generators that a rank's steps and loaders draw from, as plain values."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch

States = dict[str, Any]


class Generators:
    def __init__(self, device: torch.device, own: Iterable[torch.Generator] = ()) -> None:
        """`own` are those that the program has given to its loaders and samplers."""
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._torch = {"torch": torch.default_generator, **{f"own {n}": each for n, each in enumerate(own)}}

    def save(self) -> States:
        states: States = {name: each.get_state().numpy().tobytes() for name, each in self._torch.items()}
        name, keys, *rest = numpy.random.get_state()
        states |= {"python": random.getstate(), "numpy": (name, keys.tobytes(), *rest)}  # type: ignore[attr-defined]
        if self._module and hasattr(self._module, "get_rng_state"):
            states[self._device.type] = self._module.get_rng_state(self._device).numpy().tobytes()
        return states

    def restore(self, states: Mapping[str, Any] | None) -> None:
        if not states:
            return
        for name in self._torch.keys() & states.keys():
            self._torch[name].set_state(_tensor_of(states[name]))
        random.setstate(states["python"])
        name, keys, position, has_spare, spare = states["numpy"]
        numpy.random.set_state((name, numpy.frombuffer(keys, numpy.uint32), position, has_spare, spare))
        if self._module and self._device.type in states:
            self._module.set_rng_state(_tensor_of(states[self._device.type]), self._device)


def _tensor_of(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
