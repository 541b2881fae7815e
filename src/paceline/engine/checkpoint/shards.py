"""Tensors to and from shard files. Each rank holds a slice of each tensor, and a reader joins any slices it finds.

The files are ordinary safetensors, and that library reads them. They are written here, straight from the tensors'
memory, so that the checksum is taken on the way and the GIL stays free for the training thread.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from paceline.core.errors import UserError

_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


class Slice(NamedTuple):
    """A box within a larger tensor."""

    values: Tensor
    offset: tuple[int, ...]
    whole: tuple[int, ...]


def slices_of(tensors: dict[str, Tensor], rank: int, world: int) -> dict[str, Slice]:
    """This rank's rows of tensors that every rank holds, cut as a sharded model would hold them."""
    slices = {}
    for name, tensor in tensors.items():
        if tensor.dtype not in _NAMES or tensor.layout != torch.strided:
            raise UserError(f"{name} is a {tensor.layout} tensor of {tensor.dtype}, which a checkpoint can't hold.")
        tensor, shape = tensor.detach(), tuple(tensor.shape)
        if tensor.numel() <= 1:
            if rank == 0:
                slices[name] = Slice(tensor, (0,) * len(shape), shape)
        elif (start := rank * (rows := -(-shape[0] // world))) < shape[0]:
            slices[name] = Slice(tensor[start : start + rows], (start, *(0 for _ in shape[1:])), shape)
    return slices


def write_shard(path: Path, slices: dict[str, Slice]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Write contiguous host tensors. Returns the manifest's entry for the file, and those for its tensors."""
    ordered = dict(sorted(slices.items(), key=lambda item: -item[1].values.element_size()))  # keeps each aligned
    header, tensors, end = {}, {}, 0
    for name, (values, offset, whole) in ordered.items():
        dtype, shape = _NAMES[values.dtype], list(values.shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + values.nbytes]}
        piece = {"file": path.name, "offset": list(offset), "shape": shape}
        tensors[name] = {"dtype": dtype, "shape": list(whole), "slices": [piece]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for data in [
            memoryview(len(text).to_bytes(8, "little") + text),
            *(_memory(p.values) for p in ordered.values()),
        ]:
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": 8 + len(text) + end, "sha256": digest.hexdigest()}, tensors


def read_tensors(folder: Path, manifest: dict[str, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Each whole tensor whose name has the prefix, under the rest of its name."""
    with ExitStack() as stack:
        files = {name: stack.enter_context(safe_open(folder / name, "pt")) for name in manifest["files"]}
        for name, entry in manifest["tensors"].items():
            if name.startswith(prefix):
                whole = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]])
                for piece in entry["slices"]:
                    box = zip(piece["offset"], piece["shape"], strict=True)
                    whole[tuple(slice(at, at + size) for at, size in box)] = files[piece["file"]].get_tensor(name)
                yield name.removeprefix(prefix), whole


def _memory(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
