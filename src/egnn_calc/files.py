"""Writing files so that nothing is lost, and the container that potentials and checkpoints share."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .errors import InputError

type PathLike = str | os.PathLike[str]
VERSION = 1  # of the file format
PICTURES = ".png", ".pdf", ".svg", ".jpg"


def check_output(path: PathLike, force: bool) -> Path:
    """Say at the start, and not after the work, that a file cannot or must not be written."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not force:
        raise InputError(f"{path} exists. Choose another name, or overwrite it with --force (force=True in Python).")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"The folder {path.parent} is not writable.")
    return path


def check_picture(path: PathLike, force: bool) -> Path:
    if Path(path).suffix.lower() not in PICTURES:
        raise InputError(f"{path} must end in one of {', '.join(PICTURES)}.")
    return check_output(path, force)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` only once it is whole, so a kill or a full disk leaves the old one."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_tensors(path: Path, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """One safetensors file, with a JSON header in its metadata under the key `egnn-calc`."""
    header = {"version": VERSION, **header}
    text = json.dumps(header | {"sha256": _digest(header, arrays)}, allow_nan=False)
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(dense, {"egnn-calc": text}))


def read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays that `write_tensors` was given."""
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get("egnn-calc", "{}"))
            if not isinstance(header, dict) or "version" not in header:
                raise InputError(f"{path} is a safetensors file, but egnn-calc did not write it.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, TypeError) as error:
        with path.open("rb") as raw:
            pickled = raw.read(2) in (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
        cause = "looks like a pickle, which is never loaded" if pickled else "is truncated, damaged or of another kind"
        raise InputError(f"{path} is not a potential of egnn-calc: it {cause} ({error}).") from None
    if header["version"] != VERSION:
        raise InputError(
            f"{path} has format version {header['version']}, and this release reads version {VERSION}. "
            "Upgrade egnn-calc to open a newer file."
        )
    if header.pop("sha256", None) != _digest(header, arrays):
        raise InputError(f"{path} is damaged: its contents do not match its checksum.")
    return header, arrays


def _digest(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
