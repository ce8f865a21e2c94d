"""Saved agents: one safetensors file with a JSON header. Reading one runs no code."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.storage import migrations
from cptrl.storage.files import format_json, write_atomically

_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


class AgentCheckpoint(NamedTuple):
    """The content of an agent file: a JSON-serialisable header and named tensors."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]


def write_agent(path: str | os.PathLike[str], checkpoint: AgentCheckpoint) -> None:
    """Write `checkpoint` atomically, with the current format version and a checksum."""
    tensors = {
        name: x.detach().cpu().contiguous().clone() for name, x in checkpoint.tensors.items()
    }
    version = migrations.get_current_version("agent")
    header = format_json({"version": version, **checkpoint.header}, keep_infinity=True)
    metadata = {"cptrl": header, "sha256": _compute_checksum(header, tensors)}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def read_agent(path: Path) -> AgentCheckpoint:
    """Read and verify an agent file, and migrate it to the current format. Tensors are on CPU."""
    if not path.is_file():
        raise InputError(f"There is no saved agent at {path}.")
    try:
        # Not `safe_open`, which opens the file twice, and so fails if it is replaced in between.
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            metadata = json.loads(file.read(length))["__metadata__"]
            header = migrations.migrate_content("agent", path, json.loads(metadata["cptrl"]))
            # JSON stores a NaN metric as null.
            header["figures"] |= {k: math.nan for k, x in header["figures"].items() if x is None}
            file.seek(0)
            tensors = safetensors.torch.load(file.read())
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path} is not a cptrl agent, or is truncated.") from None
    if "sha256" in metadata and metadata["sha256"] != _compute_checksum(metadata["cptrl"], tensors):
        raise InputError(f"{path} is damaged: it does not match its checksum.")
    return AgentCheckpoint(header, migrations.migrate_agent_tensors(tensors))


def add_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename each tensor from `name` to `prefix.name`."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors named `prefix.name`, by `name`. This inverts `add_prefix`."""
    start = f"{prefix}."
    return {name[len(start) :]: x for name, x in tensors.items() if name.startswith(start)}


def _compute_checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode(errors="replace"))
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
