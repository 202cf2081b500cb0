"""Compiles every kernel for one GPU architecture, with no GPU, and prints what the compiler made as JSON Lines.

It runs as a process of its own: a compiler may abort, and Triton cannot compile where TRITON_INTERPRET was set.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import triton

from steering.kernels.launches import Launch, add_launch, edit_launch, padded, scaled_edit_launch
from steering.kernels.routes import DTYPES

HEAD_SIZES = (16, 32, 64, 80, 128, 256)
HIDDEN_SIZES = (576, 2560, 16384)


def launches() -> Iterator[tuple[str, torch.dtype, int, Launch]]:
    """One for each tiling. Only the types, strides and alignments of the tensors matter."""
    places, heads, gains = torch.zeros(2, 128, dtype=torch.long), torch.arange(8), torch.empty(2, 64)
    for dtype in DTYPES:
        for size in HEAD_SIZES:
            x, matrices = (torch.empty(shape, dtype=dtype) for shape in ((2, 64, 8, size), (8, *[padded(size)] * 2)))
            yield "edit", dtype, size, edit_launch(x, places, heads, matrices)
            if size == 128:
                yield "scaled edit", dtype, size, scaled_edit_launch(x, gains, heads, matrices)
        for size in HIDDEN_SIZES:
            hidden = torch.empty(8, size, dtype=dtype)
            yield "add", dtype, size, add_launch(hidden, hidden, torch.empty(size))
            if size == 2560:
                yield "scaled add", dtype, size, add_launch(hidden, hidden, torch.empty(size), gains)


def evidence(kernel: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    resources, ptx = dict(re.findall(r"(\w+):(\d+)", usage)), kernel.asm["ptx"]
    return {
        "shared_bytes": kernel.metadata.shared,
        "registers": int(resources["REG"]),
        "spilled_bytes": int(resources["STACK"]),
        "tensor_core_products": len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", ptx)),
        "wide_loads": len(re.findall(r"\b(?:ld\.global\.v4\.b32|cp\.async\.cg)", ptx)),
        "narrow_stores": len(re.findall(r"\bst\.global(?!\.v4\.b32)", ptx)),
    }


if __name__ == "__main__":
    for name, dtype, size, launch in launches():
        kernel = {"kernel": name, "precision": str(dtype).removeprefix("torch."), "size": size}
        print(json.dumps(kernel | evidence(launch.compile(int(sys.argv[1])))), flush=True)
