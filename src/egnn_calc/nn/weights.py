"""The constants that the operations read. `model.prepare` makes them from the parameters."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..kernels.shape import Shape


@dataclass(frozen=True)
class Layer:
    """The last row of each matrix of the scalar network is its bias."""

    edge_shape: Shape  # with the gate's degree in this layer, which is zero in the first
    shape: Shape  # with that in the next layer, or zero in the last
    table: Tensor  # (K, L + 2, C), the splines R_l and R_gate
    mixes: Tensor  # (3 + 2 · products, L + 1, C, C): of A; for U and W; before and after each product
    hidden: Tensor  # (F + (L + 2) C + 1, F)
    change: Tensor  # (F + 1, F)
    gates: Tensor | None  # (F + 1, (L + 1) C); None in the last layer, whose V nothing reads
    ends: Tensor  # (F + 1, 2C), which gives the next layer's a and b, or the read-out's hidden layer
    aims: Tensor | None  # (2, G + 1, C, C), the mixes of V that give a and b their directions; None where G is zero

    @property
    def matrices(self) -> tuple[Tensor | None, ...]:
        return self.mixes, self.hidden, self.change, self.gates, self.ends, self.aims

    @cached_property
    def transposed(self) -> tuple[Tensor | None, ...]:
        """The matrices as the backward kernel reads them: transposed, and without biases."""
        linear = [w if w is None else w.detach()[:-1] for w in self.matrices[1:-1]]
        return tuple(w if w is None else w.detach().mT.contiguous() for w in (self.mixes, *linear, self.aims))


@dataclass(frozen=True)
class Weights:
    shape: Shape
    pairs: Tensor  # (Z, Z, 4), as `Calibration.pairs` gives them
    first_h: Tensor  # (Z, F)
    first_ends: Tensor  # (Z, 2C)
    layers: tuple[Layer, ...]
    readout: Tensor  # (F + 2C,)
    limits: Tensor  # (Z, 4): binding energy, the crowding that gives all of it, the bound, and where the wall begins

    def trained(self) -> list[Tensor]:
        """The tensors that depend on the parameters."""
        of_layers = [w for layer in self.layers for w in (layer.table, *layer.matrices) if w is not None]
        return [self.first_h, self.first_ends, *of_layers, self.readout]
