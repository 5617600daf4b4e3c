"""Read and write .kiln files, and run them. This package needs NumPy and nothing else."""

from graphkiln.runtime.manifest import TensorSpec
from graphkiln.runtime.model import Model, load
from graphkiln.runtime.summary import read_summary

__all__ = ["Model", "TensorSpec", "load", "read_summary"]
