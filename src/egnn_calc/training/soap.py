"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradient covariances.

Each side's covariance is taken after whitening the other side, which fits the two factors better than plain products.
A step of our models takes a few milliseconds, so the optimiser's overhead matters: each parameter is a stack of
matrices that is rotated in one call, and all elementwise work runs once, on flat vectors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.9, 0.97  # the decay per step of the mean gradient, and of its second moments
GATHER, REFRESH = 2, 20  # steps between updates of the covariances, and of their eigenbases
FLOOR = 1e-6  # of an eigenvalue, relative to their mean


class Soap:
    """It takes over the parameters' memory, and updates them in place."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._shapes = [(p.shape[:-2].numel(), *p.shape[-2:]) for p in parameters]
        self.values = torch.cat([p.detach().flatten() for p in parameters])
        for parameter, view in zip(parameters, self._stacks(self.values)):
            parameter.data = view.view_as(parameter)
        self.mean, self.square, self._rotated, self._step = (torch.zeros_like(self.values) for _ in range(4))
        self.recent = self.values.clone()  # their running mean, which is free of most of the steps' jitter
        self.steps = self.values.new_zeros((), dtype=torch.int64)
        sides = [(stack, size) for stack, *sizes in self._shapes for size in sizes]  # left and right of each parameter
        self.covariances = [self.values.new_zeros(stack, size, size) for stack, size in sides]
        self.bases = [torch.eye(size).to(self.values).repeat(stack, 1, 1) for stack, size in sides]
        self.whiteners = [basis.clone() for basis in self.bases]
        self._views = list(zip(self._stacks(self._rotated), self._stacks(self._step)))

    def recent_parameters(self) -> list[Tensor]:
        return self._stacks(self.recent)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a run needs in order to go on. Copy into them to restore it."""
        lists = {"covariance": self.covariances, "basis": self.bases, "whitener": self.whiteners}
        numbered = {f"{name}.{n}": tensor for name, tensors in lists.items() for n, tensor in enumerate(tensors)}
        return {
            "values": self.values,
            "recent": self.recent,
            "mean": self.mean,
            "square": self.square,
            "steps": self.steps,
        } | numbered

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float, decay: float) -> None:
        stacks = [g.reshape(shape) for g, shape in zip(gradients, self._shapes)]
        steps = int(self.steps.add_(1))
        if steps % GATHER == 0 or steps < REFRESH:
            self._gather(stacks)
        if steps % REFRESH == 0 or steps < REFRESH:
            self._refresh()

        bases = list(zip(self.bases[::2], self.bases[1::2]))
        for g, (left, right), (rotated, _) in zip(stacks, bases, self._views):
            torch.bmm(torch.bmm(left.mT, g), right, out=rotated)
        self.mean.lerp_(self._rotated, 1 - MOMENTUM)
        self.square.lerp_(self._rotated.square_(), 1 - MEMORY)
        torch.div(self.mean, self.square.add(1e-20).sqrt_(), out=self._rotated).clamp_(-1, 1)
        for (left, right), (rotated, step) in zip(bases, self._views):
            torch.bmm(torch.bmm(left, rotated), right.mT, out=step)
        unbiased = (1 - MEMORY**steps) ** 0.5 / (1 - MOMENTUM**steps)
        self.values.mul_(1 - rate * decay).sub_(self._step, alpha=rate * unbiased)
        self.recent.lerp_(self.values, 1 - MEMORY)

    def _gather(self, stacks: Sequence[Tensor]) -> None:
        for n, g in enumerate(stacks):
            rows, columns = torch.bmm(g, self.whiteners[2 * n + 1]), torch.bmm(self.whiteners[2 * n].mT, g)
            self.covariances[2 * n].baddbmm_(rows, rows.mT, beta=MEMORY)
            self.covariances[2 * n + 1].baddbmm_(columns.mT, columns, beta=MEMORY)

    def _refresh(self) -> None:
        """One power iteration moves each basis toward its covariance's eigenvectors, and the moments turn with it."""
        for n, moments in enumerate(zip(self._stacks(self.mean), self._stacks(self.square))):
            for side in 0, 1:
                covariance, old = self.covariances[2 * n + side], self.bases[2 * n + side]
                size = covariance.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
                power = covariance / size @ old + FLOOR * old
                values, order = (old * power).sum(1, keepdim=True).sort(dim=2, descending=True, stable=True)
                new = torch.linalg.qr(power.take_along_dim(order, 2)).Q
                self.whiteners[2 * n + side].copy_(new * (values.clamp(min=0) + FLOOR).rsqrt())
                turn, (mean, square) = old.mT @ new, (x if side else x.mT for x in moments)
                mean.copy_(mean @ turn)
                square.copy_(square @ turn.square())
                old.copy_(new)

    def _stacks(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([stack * rows * columns for stack, rows, columns in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes)]
