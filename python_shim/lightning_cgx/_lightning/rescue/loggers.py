"""Has another process go on with a fit's logs, in the same folders."""

import csv
import warnings
from collections.abc import Iterable
from pathlib import Path

from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Logger


def versions_of(loggers: Iterable[Logger]) -> list[int | None]:
    """Only a logger that numbers its folders has one that another process could take."""
    return [each.version if type(each.version) is int else None for each in loggers]


def keep_table(logger: Logger) -> None:
    """A CSVLogger deletes the metrics that it finds in its folder."""
    if "CSV" not in type(logger).__name__:
        return
    table = Path(str(logger.log_dir), "metrics.csv")
    if table.is_file() and (text := table.read_bytes()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            private.open_anew(logger, next(csv.reader([text.splitlines()[0].decode()])))
        table.write_bytes(text)
