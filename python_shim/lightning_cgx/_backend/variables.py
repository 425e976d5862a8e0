"""Sets environment variables for a while only, so that later jobs and child processes do not inherit them."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping


@contextlib.contextmanager
def restored(names: Iterable[str]) -> Iterator[None]:
    """Afterwards, these variables are as they were before."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    with restored(variables):
        os.environ.update(variables)
        yield


def unset_among(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not os.getenv(name, "").strip()}
