"""Named tensors in the files that other tools read and write: safetensors, torch's own, and HDF5."""

import argparse
import io
import json
import pickle
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from launcher.errors import RequestError
from launcher.models.pruned_widths import METADATA, Widths
from launcher.runs.checkpoints import HDF5, TORCH

Tensors = dict[str, torch.Tensor]
INSIDE = ("state_dict", "model", "model_state_dict", "model_state", "net")  # where training scripts put the model


def read_tensors(path: Path, prefix: str | None = None) -> Tensors:
    """With a `prefix` that names another part of a torch file than its model, such as `model_ema`, the whole file."""
    suffix = path.suffix.lower()
    read = (
        partial(_from_torch, prefix=prefix) if suffix in TORCH else _from_hdf5 if suffix in HDF5 else _from_safetensors
    )
    try:
        return read(path)
    except pickle.UnpicklingError:
        raise RequestError(
            f"{path} is damaged, or holds objects whose loading would run code. Save only model.state_dict()."
        ) from None
    except (
        safetensors.SafetensorError,
        RuntimeError,
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        struct.error,
    ) as error:
        if "TorchScript" in str(error):
            raise RequestError(f"{path} is a TorchScript program. Save its state_dict().") from None
        raise RequestError(
            f"{path} is not a whole {suffix} file of tensors ({str(error)[:200]}). Copy it again."
        ) from None


def read_widths(path: Path) -> Widths:
    """Those that the export of a pruned model notes. `path` has been read once."""
    if path.suffix.lower() != ".safetensors":
        return {}
    with safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(METADATA, "{}"))


def file_content(tensors: Mapping[str, torch.Tensor], suffix: str) -> bytes:
    """For a torch or an HDF5 file."""
    content = io.BytesIO()
    if suffix.lower() in TORCH:
        torch.save(dict(tensors), content)
    else:
        with _h5py().File(content, "w") as file:
            for name, tensor in tensors.items():
                file[name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return content.getvalue()


def _from_safetensors(path: Path) -> Tensors:
    return safetensors.torch.load(path.read_bytes())


def _from_torch(path: Path, prefix: str | None) -> Tensors:
    with torch.serialization.safe_globals([argparse.Namespace]):  # most scripts save their arguments too
        stored = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(stored, Mapping):
        raise RequestError(f"{path} holds a {type(stored).__name__}. Save model.state_dict().")
    if prefix and (part := prefix.partition(".")[0]) not in INSIDE and isinstance(stored.get(part), Mapping):
        return _flat(stored)
    return _flat(next((stored[key] for key in INSIDE if isinstance(stored.get(key), Mapping)), stored))


def _flat(tree: Mapping[Any, Any], prefix: str = "") -> Tensors:
    found = {f"{prefix}{name}": value for name, value in tree.items() if torch.is_tensor(value)}
    for name, value in tree.items():
        found |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {}
    return found


def _from_hdf5(path: Path) -> Tensors:
    h5py, found = _h5py(), {}

    def take(name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset) and entry.dtype.kind in "fiub":
            found[name.replace("/", ".")] = torch.as_tensor(entry.astype(entry.dtype.newbyteorder("="))[()])

    with h5py.File(path) as file:
        file.visititems(take)
    return found


def _h5py() -> Any:
    try:
        import h5py
    except ImportError:
        raise RequestError('HDF5 files need the extra `hdf5`: pip install "batch-launcher[hdf5]".') from None
    return h5py
