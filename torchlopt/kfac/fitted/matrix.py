"""`FittedCurvature`: a block-diagonal curvature matrix to compute with."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Generator, Tensor

from torchlopt._checks import check_finite, check_not_negative
from torchlopt._precision import full_precision_products, no_autocast
from torchlopt.kfac.blocks.base import BlockState
from torchlopt.kfac.capture.layers import Slot, by_parameter
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.fitted import files
from torchlopt.kfac.fitted.blocks import FittedBlock, diagonalise
from torchlopt.kfac.fitted.vectors import check_vector


class FittedCurvature:
    """The curvature F of a loss, as `fit_curvature` and `KFAC.curvature` return it.

    Vectors are dicts keyed as `named_parameters()`, with an entry for each parameter that is trained. Damping is
    exact: it is added to the eigenvalues.
    """

    def __init__(self, blocks: Sequence[FittedBlock], shapes: Mapping[str, Sequence[int]]) -> None:
        self._blocks, self._shapes = list(blocks), {name: tuple(shape) for name, shape in shapes.items()}

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "FittedCurvature":
        """Read what `save` wrote."""
        return cls(*files.read(path, torch.device(device)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. It is replaced whole or not at all."""
        files.write(path, self._blocks, self._shapes)

    @property
    def factors(self) -> dict[str, dict[str, Tensor]]:
        """Copies of each block's tensors, under the name of its weight.

        A Kronecker block has "A" for the inputs, with the bias last, and "G" for the outputs. Each leads with the
        layer's groups, and is a stack of matrices or of diagonals. EKFAC adds "scales", and the factors' vectors that
        they belong to. A diagonal block has "D", and a full one "M".
        """
        return {
            block.layer.lead.label(block.layer.lead.key): {name: each.clone() for name, each in block.factors.items()}
            for block in self._blocks
        }

    def multiply(self, vector: Mapping[str, Tensor], damping: float = 0.0, power: float = 1.0) -> dict[str, Tensor]:
        """`(F + damping * I)**power @ vector`."""
        check_vector(vector, self._shapes)
        check_finite("power", power)
        self._check_damping(damping, must_be_definite=power < 0)

        def product(block: FittedBlock) -> Tensor:
            own = {slot.key: vector[slot.key].to(block.like) for slot in block.layer.slots}
            return block.basis.multiply(block.layer.join(own), lambda values: (values + damping) ** power)

        return self._by_parameter(product)

    def logdet(self, damping: float = 0.0) -> Tensor:
        """The log of the determinant of `F + damping * I`."""
        self._check_damping(damping, must_be_definite=True)
        parts = [(block.basis.values + damping).log().sum() for block in self._diagonalised]
        return torch.stack([part.to(parts[0]) for part in parts]).sum()

    def sample(self, generator: Generator, damping: float = 0.0) -> dict[str, Tensor]:
        """A draw from the normal distribution whose mean is 0 and whose precision is `F + damping * I`."""
        if not isinstance(generator, Generator):
            raise TypeError(f"generator must be a torch.Generator, got {generator!r}.")
        self._check_damping(damping, must_be_definite=True)

        def draw(block: FittedBlock) -> Tensor:
            values = (basis := block.basis).values
            noise = torch.randn(values.shape, generator=generator, dtype=values.dtype, device=generator.device)
            return basis.rotate(noise.to(values.device) * (values + damping).rsqrt(), into=False)

        return self._by_parameter(draw)

    @classmethod
    def _of_blocks(
        cls, curvature: ModelCurvature, states: Sequence[BlockState], copy: bool = True
    ) -> "FittedCurvature":
        def named(slot: Slot | None) -> Slot | None:
            return slot and slot._replace(key=curvature.names[slot.key])

        layers = [
            each.layer._replace(weight=named(each.layer.weight), bias=named(each.layer.bias))
            for each in curvature.blocks
        ]
        shapes = {curvature.names[key]: param.shape for key, param in curvature.params.items()}
        return cls([FittedBlock.of(*each, copy) for each in zip(curvature.blocks, states, layers, strict=True)], shapes)

    @functools.cached_property
    def _diagonalised(self) -> list[FittedBlock]:
        diagonalise(self._blocks)
        return self._blocks

    def _by_parameter(self, compute: Callable[[FittedBlock], Tensor]) -> dict[str, Tensor]:
        found = []
        for block in self._diagonalised:
            with no_autocast(block.like.device), full_precision_products(block.like.device):
                found.append((block.layer, compute(block).reshape(block.layer.shape)))
        return {name: each.contiguous() for name, each in by_parameter(found, self._shapes).items()}

    def _check_damping(self, damping: float, must_be_definite: bool) -> None:
        check_not_negative("damping", damping)
        for block in self._diagonalised if must_be_definite and not damping else ():
            if block.is_singular():
                raise ValueError(f"The block of {block.layer.lead.key!r} is singular. Pass a damping above 0.")
