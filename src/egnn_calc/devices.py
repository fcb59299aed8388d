"""Choosing a device, and running out of its memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .errors import InputError
from .kernels import buffers, cuda


def usable(name: str | torch.device) -> torch.device:
    """The device with its index, or an error that says what is missing."""
    try:
        device = torch.device(name)
        if cuda.serves(device):
            cuda.require(device)
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    return buffers.CPU if found.type == "cpu" else found


@contextmanager
def reporting_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            f"The device {device} ran out of memory. Use fewer atoms, a smaller size of model or the CPU, or stop "
            "other programs that use the device."
        ) from None
