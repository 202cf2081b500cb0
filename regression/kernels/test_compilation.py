"""This package's kernels, compiled ahead of time for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steering.checks.check import NotCovered
from steering.checks.comparison import Comparison, close, within
from steering.ports import Port, PortError

from .backend import kernel_check

SHARED_BYTES = 99 * 1024  # The limit of sm_86 and sm_89; sm_80 and sm_90 have more.


def shortcomings(made: dict[str, Any]) -> Iterator[Comparison]:
    name = "{kernel} in {precision} at size {size}".format(**made)
    yield within(f"the shared memory of {name}", made["shared_bytes"], high=SHARED_BYTES)
    yield close(f"the spilled bytes of {name}", made["spilled_bytes"], 0)
    yield within(f"the count of 16-byte loads in {name}", made["wide_loads"], low=1)
    yield close(f"the count of stores under 16 bytes in {name}", made["narrow_stores"], 0)
    # In float32, tensor cores would mean TF32.
    wanted = made["kernel"].endswith("edit") and made["precision"] != "float32"
    yield close(f"the use of tensor cores by {name}", made["tensor_core_products"] > 0, wanted)


def _compilation_check(capability: int) -> Any:
    def compiles(port: Port, case: None) -> Iterator[Comparison]:
        if not find_spec("triton"):
            raise NotCovered("Triton is not installed")
        command = [sys.executable, "-P", str(Path(__file__).with_name("compilation.py")), str(capability)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
        if done.returncode:
            raise PortError(f"compiling for sm_{capability} failed:\n{done.stderr[-2000:]}")
        for line in done.stdout.splitlines():
            yield from shortcomings(json.loads(line))

    statement = f"This package's kernels compile for sm_{capability} with 16-byte accesses, no spills and no TF32."
    return kernel_check(f"compiles_sm{capability}", None, statement, compiles, pinned=[None])


test_compiles_sm80, test_compiles_sm90 = map(_compilation_check, (80, 90))
