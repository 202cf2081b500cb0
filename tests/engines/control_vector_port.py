"""llama.cpp as a port whose steering goes through our GGUF export and llama.cpp's own control-vector call."""

import tempfile
from pathlib import Path

import gguf
import torch

from steering import ControlVector
from steering.artifacts.exports import export
from steering.engines.as_port import EnginePort
from steering.engines.llama_cpp import LlamaCppEngine

unsupported = ["first_layer"]


class Exported(LlamaCppEngine):
    def additions(self, steering):
        return []

    def context(self, steering, cells, sequences, *, rewritable):
        context, (fixed,) = super().context(steering, cells, sequences, rewritable=False), steering
        if fixed.alpha and any(vector.any() for vector in fixed.vectors.values()):
            with tempfile.TemporaryDirectory() as folder:
                export(ControlVector(fixed.vectors), "gguf", path := Path(folder, "v.gguf"), alpha=fixed.alpha)
                tensors = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(path).tensors}
            context.add_control_vector({int(name.removeprefix("direction.")): each for name, each in tensors.items()})
        return context


vector_logits = EnginePort(Exported.load).vector_logits
