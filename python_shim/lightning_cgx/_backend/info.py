"""What `python -m lightning_cgx info` prints."""

import importlib.metadata
import platform

import torch

from lightning_cgx._backend import library


def report() -> str:
    record = library.build_record()
    rows = {
        "lightning-cgx": record["version"],
        "python": f"{platform.python_version()} ({platform.machine()})",
        "torch": library.describe_torch(),
        "lightning": _installed_version("lightning"),
        "pytorch-lightning": _installed_version("pytorch-lightning"),
        "library": library.library_path(),
        "built for torch": ", ".join(library.releases()),
        "compiler": record["compiler"],
        "vector path": torch.ops.cgx._vector_path(),
        "CUDA kernels": _cuda_kernels(record),
        "MPI transport": _mpi_transport(record),
    }
    width = max(map(len, rows))
    return "\n".join(f"{name:{width}}  {value}" for name, value in rows.items())


def _installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cuda_kernels(record: library.BuildRecord) -> str:
    if "cuda" not in record["companions"]:
        return "not built"
    use = f"{torch.cuda.device_count()} GPUs visible" if torch.version.cuda else "unused by this torch"
    return f"built with CUDA {record['cuda_compiler']}; {use}"


def _mpi_transport(record: library.BuildRecord) -> str:
    if "mpi" not in record["companions"]:
        return "not built"
    try:
        return torch.ops.cgx._mpi_version()
    except RuntimeError as error:
        return str(error)
