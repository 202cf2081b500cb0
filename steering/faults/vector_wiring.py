"""Faults in adding a fixed vector at chosen layers."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..models.sites import sites
from ..ports.plain_steering import PlainSteering
from .fault import Fault

Vectors = dict[int, Tensor]


class VectorWiring(Fault, PlainSteering):
    spoils = ("vector_logits",)

    def vector_logits(
        self, model: str, *arrays: np.ndarray, layers: list[int], alpha: float, continuation: np.ndarray
    ) -> np.ndarray:
        def steer(vector: Tensor, module: Any, arguments: Any, output: Tensor) -> Tensor:
            return self.shift(output, vector.to(output), alpha)

        network, (ids, attention, vectors) = self.network(model), arrays
        blocks = [each.block for each in sites(network)]
        by_block = {range(len(blocks))[layer]: torch.tensor(each) for layer, each in zip(layers, vectors, strict=True)}
        if continuation.size:
            ids, attention = self.padded_on_the_left(attention, ids, attention)
        with self.hooks(network) as hooks:
            for block, vector in self.placed(by_block, len(blocks)).items():
                hooks.enter_context(blocks[block].register_forward_hook(partial(steer, vector)))
            return self.logits(network, ids, attention, continuation)

    def placed(self, vectors: Vectors, depth: int) -> Vectors:
        return vectors

    def shift(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        return hidden + alpha * vector


class FixedVectorOneLayerEarly(VectorWiring):
    """each vector added one layer early; add the vector of layer N to the output of block N, from zero."""

    def placed(self, vectors: Vectors, depth: int) -> Vectors:
        return {block - 1: vector for block, vector in vectors.items() if block}


class FixedVectorOneLayerLate(VectorWiring):
    """each vector added one layer late; note that llama.cpp's buffer of control vectors starts at layer 1."""

    def placed(self, vectors: Vectors, depth: int) -> Vectors:
        return {block + 1: vector for block, vector in vectors.items() if block + 1 < depth}


class FixedVectorDropsLastLayer(VectorWiring):
    """the vector of the model's last layer dropped; include the end of the range of layers."""

    def placed(self, vectors: Vectors, depth: int) -> Vectors:
        return {block: vector for block, vector in vectors.items() if block < depth - 1}


class FixedVectorDropsFirstLayer(VectorWiring):
    """the vector of layer 0 dropped, as by llama.cpp's control vectors; add it, or declare first_layer unsupported."""

    def placed(self, vectors: Vectors, depth: int) -> Vectors:
        return {block: vector for block, vector in vectors.items() if block}


class FixedVectorOnPromptOnly(VectorWiring):
    """the vectors added to the prompt alone; add them to generated tokens too."""

    def shift(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        return hidden if self.start else super().shift(hidden, vector, alpha)


class FixedVectorNormalised(VectorWiring):
    """the vector scaled to each token's norm, as in CCS; add α·v as it is."""

    def shift(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        return reference.ccs_add(hidden, vector, alpha=alpha) if vector.any() else hidden
