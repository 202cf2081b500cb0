"""Modules that a release named, in its manual or in a printed snippet, and that have moved since."""

import sys
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec

MOVED = {
    "steering.evals.model": "steering.evals.harness.model",
    "steering.evals.speedup": "steering.evals.harness.speedup",
    "steering.regression.kernel_cases": "steering.regression.kernels.cases",
    "steering.regression.kernel_compilation": "steering.regression.kernels.compilation",
    "steering.regression.model_cases": "steering.regression.model.cases.prompts",
    "steering.regression.test_model_reading": "steering.regression.model.test_reading",
    "steering.regression.test_model_steering": "steering.regression.model.test_steering",
    "steering.regression.test_kernel_compilation": "steering.regression.kernels.test_compilation",
    "steering.regression.test_kernel_model": "steering.regression.kernels.test_model",
    "steering.regression.test_kernel_results": "steering.regression.kernels.test_results",
    "steering.regression.test_kernel_sizes": "steering.regression.kernels.test_sizes",
}

_FORWARD = """
import importlib, runpy, sys
if __name__ == "__main__":
    runpy.run_module({new!r}, run_name="__main__", alter_sys=True)
else:
    sys.modules[__name__] = importlib.import_module({new!r})
"""


class _Forwarder(InspectLoader):
    """An old name imports the very module of the new name, and `python -m` runs it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def get_source(self, name: str) -> str:
        return _FORWARD.format(new=MOVED[name])


sys.meta_path.append(_Forwarder())
