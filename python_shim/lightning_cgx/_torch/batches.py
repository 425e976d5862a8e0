"""Looks into a program's batches and states, which may be any nest of collections."""

import dataclasses
import pickle
import zlib
from collections.abc import Iterator, Mapping

import torch

_PLAIN = (torch.Tensor, int, float, bool, str, bytes, type(None))


def leaves_in(nest: object) -> Iterator[object]:
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    elif dataclasses.is_dataclass(nest):
        nest = [getattr(nest, field.name, None) for field in dataclasses.fields(nest)]
    if isinstance(nest, list | tuple):
        for part in nest:
            yield from leaves_in(part)
    else:
        yield nest


def tensors_in(nest: object) -> list[torch.Tensor]:
    return [each for each in leaves_in(nest) if isinstance(each, torch.Tensor)]


def digest_of(batch: object) -> int | None:
    """Is the same in every process for the same values. None, if it has none that can be read."""
    digest = None
    for leaf in leaves_in(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().resolve_conj().reshape(-1).clone().view(torch.uint8).numpy()
        if hasattr(leaf, "tobytes") or isinstance(leaf, int | float | str | bytes):
            digest = zlib.crc32(
                leaf.tobytes() if hasattr(leaf, "tobytes") else pickle.dumps(leaf, 4), digest or 0
            )
    return digest


def is_plain(state: object) -> bool:
    """Whether a checkpoint that holds it still loads with weights_only=True."""
    if type(state) in (dict, list, tuple):
        return all(map(is_plain, state.items() if isinstance(state, dict) else state))  # type: ignore[call-overload]
    return type(state) in _PLAIN
