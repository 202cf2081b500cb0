"""Faults in wiring the CCS vector into a model."""

from typing import Any

import torch
from torch import Tensor

from ..ports.plain_steering import PlainSteering
from .fault import Fault


class CcsWiring(Fault, PlainSteering):
    spoils = ("ccs_logits",)


class VectorOneLayerEarly(CcsWiring):
    """the vector added to the block's input, one layer early; add it to the output of that block, from zero."""

    def block(self, model: Any, layer: int) -> torch.nn.Module:
        return super().block(model, layer - 1) if layer else model.get_input_embeddings()


class VectorOnMlpOutput(CcsWiring):
    """the vector added to the MLP's output, before the residual; add it to the block's output."""

    def block(self, model: Any, layer: int) -> torch.nn.Module:
        return super().block(model, layer).get_submodule("mlp")


class OutputAssumedTuple(CcsWiring):
    """a block's output taken for a tuple, so output[0] steers the first row alone; check whether it is a tensor."""

    def add(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        return torch.cat([super().add(hidden[:1], vector, alpha), hidden[1:]])


class VectorOnPromptOnly(CcsWiring):
    """generated tokens left unsteered; add the vector on every forward call."""

    def add(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        return hidden if self.start else super().add(hidden, vector, alpha)


class VectorSkipsFirstToken(CcsWiring):
    """the first token left unsteered in the model; steer every token."""

    def add(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        first = self.inputs["position_ids"][..., None] == 0
        return torch.where(first, hidden, super().add(hidden, vector, alpha))
