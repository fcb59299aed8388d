"""One training run: its steps, its schedule and the state that a checkpoint keeps."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import cpu
from ..nn.model import Model
from . import loss
from .examples import Batch, sample
from .ranks import Ranks
from .recipe import Recipe
from .soap import Soap

WARM_UP = 100  # steps
BRAKE = 50  # a step shrinks where the gradient's norm exceeds this × √atoms × the typical force
COPIED = 0.6  # the share of the teachers' copies in a batch
CHECKS, BETWEEN_CHECKS = 40, 40  # at most this many validations in a run, and at least this many steps apart
CHECKED_ATOMS = 4000  # at most, in each of them


@dataclass
class Progress:
    """All of a run's state but its tensors. Errors are MAEs of energy per atom, force and virial per atom."""

    rate: float
    step: int = 0
    seconds: float = 0.0
    errors: list[float] = field(default_factory=lambda: [0.1, 1.0, 1.0])  # a running mean over the batches
    norm: float = 0.0  # a running mean of the gradient's norm
    noise: float = 0.02  # the validation force error, relative to the typical force
    teachers: int | None = None  # how many the run gets; None until it has decided
    per_teacher: float = 0.0  # the share of the budget that each takes
    history: list[dict[str, Any]] = field(default_factory=list)


class Run:
    """The parameters and the optimiser stay on the CPU, and the recipe's device computes the gradients."""

    def __init__(
        self, model: Model, recipe: Recipe, examples: Sequence[Batch], valid: Sequence[Batch], ranks: Ranks
    ) -> None:
        self.model, self.recipe, self.examples, self.valid, self.ranks = model, recipe, examples, valid, ranks
        self.device = torch.device(recipe.device)
        self.parameters = [parameter.requires_grad_() for parameter in model.parameters.values()]
        self.optimiser, self.progress = Soap(self.parameters), Progress(rate=recipe.rate)
        self._checked = sample(valid or examples, CHECKED_ATOMS)
        self._frame_size = float(np.mean([e.sizes[0] for e in examples]))
        self._labelled = np.any([[np.isfinite(x).any() for x in (e.energy, e.forces)] for e in examples], axis=0)
        self.teachers: list[Model] = []
        self.teaching = 0.0  # how far the next teacher is
        self.copies: Sequence[Batch] = ()  # frames that the teachers labelled
        self._orders: dict[int, np.ndarray] = {}

    @property
    def fraction(self) -> float:
        """How much is spent of the budget that the teachers leave."""
        steps, minutes = self.recipe.steps, self.recipe.minutes
        spent = self.progress.step / steps if steps else self.progress.seconds / (60 * (minutes or 0))
        return min(1, spent / self._own_share)

    @property
    def overall(self) -> float:
        """How much is spent of the whole budget."""
        return self.fraction * self._own_share + (len(self.teachers) + self.teaching) * self.progress.per_teacher

    @property
    def epochs(self) -> float:
        return self.progress.step * self.recipe.batch / len(self.examples)

    @property
    def _own_share(self) -> float:
        return 1 - (self.progress.teachers or 0) * self.progress.per_teacher

    @property
    def _last_check(self) -> int:
        return self.progress.history[-1]["step"] if self.progress.history else 0

    def steps(self) -> Iterator[None]:
        """Train until the budget is spent, pausing after each step."""
        # Half of a step is Python, so two halves of a batch on two threads overlap better than threads in each kernel.
        lanes = 1 if self.device.type != "cpu" else min(2, self.recipe.threads, self.recipe.batch // self.ranks.count)
        with ThreadPoolExecutor(1, "egnn-calc-training") as helper:
            self._gradient(helper, lanes)  # compiling is not taken from the budget
            self._best, self._good = self._score(self._validated(self.model)), self._snapshot()
            due, began = int(self.fraction * CHECKS) + 1, time.perf_counter()
            while self.fraction < 1:
                self._step(helper, lanes)
                if self.fraction * CHECKS >= due and self.progress.step >= self._last_check + BETWEEN_CHECKS:
                    due = int(self.fraction * CHECKS) + 1
                    self.check()
                self.spend(began)
                yield
                began = time.perf_counter()
            if self._last_check < self.progress.step:
                self.check()

    def spend(self, began: float) -> None:
        self.progress.seconds += self.ranks.agreed(time.perf_counter() - began)[0]

    def check(self) -> None:
        """Validate the weights' recent mean. A diverged run goes on from its last good state, at half the rate."""
        pairs = zip(self.model.parameters.items(), self.optimiser.recent_parameters())
        recent = replace(self.model, parameters={name: mean.view_as(p) for (name, p), mean in pairs})
        errors = self._validated(recent if self.fraction < 1 else self.model)
        score = self._score(errors)
        if score < max(3 * self._best, 0.5):
            self._best, self._good = min(self._best, score), self._snapshot()
            self.progress.noise = float(np.nan_to_num(errors[1] / self.recipe.force, nan=0.01))
        else:
            self._retreat()
        self._record(errors)

    def _validated(self, model: Model) -> np.ndarray:
        sizes = loss.mean_sizes(loss.errors_on(model, self._checked, self.device).tally())
        return np.array(self.ranks.agreed(*sizes))

    def _retreat(self) -> None:
        self.restore(self._good | {"values": self._good["recent"]})  # those are the weights that were validated
        self.progress.rate /= 2

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self.optimiser.state().items():
            tensor.copy_(tensors[name])

    def _step(self, helper: ThreadPoolExecutor, lanes: int) -> None:
        progress = self.progress
        found, tally, atoms = self._gradient(helper, lanes)
        norm = float(torch.stack(torch._foreach_norm(found)).norm())
        progress.step += 1
        if not norm < np.inf:
            return self._retreat()
        sizes, usual = loss.mean_sizes(tally), progress.norm or norm
        progress.errors = np.where(
            np.isnan(sizes), progress.errors, 0.98 * np.array(progress.errors) + 0.02 * sizes
        ).tolist()
        progress.norm = 0.98 * usual + 0.02 * min(norm, 2 * usual)
        if norm > 2 * usual:
            torch._foreach_mul_(found, 2 * usual / norm)
        # The model is a polynomial of high degree: once its inner values grow, a full step sends it into chaos.
        brake = min(1, BRAKE * atoms**0.5 * self.recipe.force / max(norm, usual, 1e-30))
        schedule = min(progress.step / WARM_UP, 1 - self.fraction)
        self.optimiser.step(found, progress.rate * schedule * brake, self._decay())

    def _gradient(self, helper: ThreadPoolExecutor, lanes: int) -> tuple[list[Tensor], np.ndarray, int]:
        """For the whole batch: the parameters' gradients, the tally of its errors, and its number of atoms."""
        weights, frames, step = self.model.prepare(device=self.device), self._frames(), self.progress.step
        # Energies are few and noisy, so they take their full weight only as the steps become small.
        soft = np.array(self.progress.errors) * [0.5, 1, 1.5]
        present = loss.Loss(1 + (self.recipe.energy_weight - 1) * self.fraction**3, soft, self._frame_size)

        def share(lane: int) -> tuple[list[Tensor], np.ndarray]:
            with cpu.using_threads(self.recipe.threads // lanes):
                number = self.ranks.own * lanes + lane
                batch = Batch.join(frames[number :: self.ranks.count * lanes])
                gradients, errors = loss.gradient(
                    weights, self.model.calibration, batch, present, (-1) ** (step + number)
                )
                return gradients, errors.tally()

        other = helper.submit(share, 1) if lanes > 1 else None
        total, tally = share(0)
        if other:
            more, more_tally = other.result()
            torch._foreach_add_(total, more)
            tally += more_tally
        found = list(torch.autograd.grad(weights.trained(), self.parameters, total))
        return *self.ranks.summed(found, tally), sum(frame.sizes[0] for frame in frames)

    def _frames(self) -> list[Batch]:
        """This step's frames. Each epoch has its own order, which follows from the seed, so resuming repeats it."""
        frames, first = [], self.progress.step * self.recipe.batch
        for epoch, position in (divmod(n, len(self.examples)) for n in range(first, first + self.recipe.batch)):
            if epoch not in self._orders:
                self._orders = {epoch: np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.examples))}
            frames.append(self.examples[self._orders[epoch][position]])
        if self.copies:
            random = np.random.default_rng([self.recipe.seed, self.progress.step, 1])
            return [
                self.copies[int(random.integers(len(self.copies)))] if random.random() < COPIED else own
                for own in frames
            ]
        return frames

    def _decay(self) -> float:
        """What the model cannot predict acts as noise, and the best weight decay grows with the noise.

        A run with few passes over the data, or with the teachers' copies, overfits less and needs less.
        """
        passes = 2 if self.copies else self.epochs / max(self.fraction, 1e-9)
        return min(max(self.progress.noise, 0.002), 0.1) * min(1, passes / 60) ** 0.5

    def _score(self, errors: np.ndarray) -> float:
        """Force and energy errors together, relative to the typical force. NaN predictions give infinity."""
        sizes = errors[:2]
        return float(np.nansum(sizes) / self.recipe.force) if np.isfinite(sizes).any() else np.inf

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.optimiser.state().items()}

    def _record(self, checked: np.ndarray) -> None:
        def named(values: Any, known: Any) -> dict[str, float | None]:
            return {name: float(x) if ok else None for name, x, ok in zip(("energy", "forces"), values, known)}

        self.progress.history.append(
            {
                "step": self.progress.step,
                "training": named(self.progress.errors, self._labelled),
                "validation": named(checked, np.isfinite(checked) & bool(self.valid)),
            }
        )
