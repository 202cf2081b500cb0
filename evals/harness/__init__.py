"""Our tasks and methods under lm-eval. The YAML files in `tasks/` point here, which also registers our model."""

from .model import SteeredLM
from .task import HarnessTask

__all__ = ["HarnessTask", "SteeredLM"]
