"""What is inside a checkpoint: a safetensors file for each part with tensors, and a manifest. Nothing is pickled."""

import errno
import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch

from launcher.errors import RequestError
from launcher.runs.checkpoints import MANIFEST
from launcher.runs.files import write_file
from launcher.runtime.checkpoint import encryption
from launcher.runtime.checkpoint.encryption import Cipher

FORMAT = 1
State = dict[str, Any]  # flat: each value is a tensor, or something that JSON holds


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class DamagedCheckpoint(RequestError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    phase: str  # which call of the loop
    position: dict[str, Any]  # step, epoch and steps_per_epoch
    architecture: dict[str, Any]  # enough to build the model, with no data at hand
    parts: dict[str, State]


def serialized(tensors: Mapping[str, torch.Tensor], notes: Mapping[str, str] | None = None) -> bytes:
    # Copied, because safetensors takes neither channels-last tensors nor tied ones.
    dense = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    return safetensors.torch.save(dense, {"format": "pt", **(notes or {})})


def write_checkpoint(checkpoint: Checkpoint, folder: Path, cipher: Cipher | None = None) -> None:
    entries: dict[str, dict[str, Any]] = {}
    for name, state in checkpoint.parts.items():
        tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
        entries[name] = {"values": {key: value for key, value in state.items() if key not in tensors}}
        if tensors:
            content, file = serialized(tensors), f"{name}.safetensors"
            content = cipher.encrypt(content, file) if cipher else content
            write_file(folder / file, content)
            entries[name] |= {"file": file, "sha256": hashlib.sha256(content).hexdigest()}
    manifest = {"format": FORMAT, "time": time.time()} | vars(checkpoint) | {"parts": entries}
    if cipher:
        manifest["encryption"] = {"scheme": encryption.NAME, "salt": cipher.salt.hex()}
    write_file(folder / MANIFEST, json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode())


def read_checkpoint(folder: Path, secret: bytes | None = None, only: Iterable[str] | None = None) -> Checkpoint:
    folder = folder.resolve()  # a link may move on while we read
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise RequestError(
                f"{folder} has format {manifest['format']}, but this release reads {FORMAT}. Upgrade it."
            )
        if manifest.pop("sha256") != _digest(manifest):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        cipher = None
        if "encryption" in manifest:
            if secret is None:
                raise RequestError(f"{folder} is encrypted. Give checkpoint.key_file or checkpoint.key_variable.")
            cipher = Cipher.derive(secret, bytes.fromhex(manifest["encryption"]["salt"]))
        parts = {
            name: _part(folder, part, cipher) for name, part in manifest["parts"].items() if not only or name in only
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EIO):
            raise  # such as a stale handle, which says nothing of the checkpoint
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {error}.") from None
    return Checkpoint(manifest["phase"], manifest["position"], manifest["architecture"], parts)


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _part(folder: Path, entry: dict[str, Any], cipher: Cipher | None) -> State:
    if "file" not in entry:
        return entry["values"]
    content = (folder / entry["file"]).read_bytes()
    if hashlib.sha256(content).hexdigest() != entry["sha256"]:
        raise ValueError(f"{entry['file']} does not match its checksum")
    if (plain := cipher.decrypt(content, entry["file"]) if cipher else content) is None:
        raise RequestError(f"{folder} was encrypted with another key. Give the one that the run was started with.")
    return entry["values"] | safetensors.torch.load(plain)
