"""The ACMP equation as ASE dynamics, so that ASE's trajectories and viewer work on it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from ase import Atoms
from ase.optimize.optimize import Dynamics
from torch import Tensor

from egnn_calc.acmp.equation import Coefficient, Weights, dirichlet_energy, integrate
from egnn_calc.errors import InputError
from egnn_calc.nn.edges import complete_edges


class ACMPDynamics(Dynamics):
    """Moves atoms by the ACMP equation, with their positions in Å as its three channels.

    This is first-order toy dynamics: it has no masses, momenta, calculator or periodic images, and time has no unit.
    The wells lie at ±1 Å on each Cartesian axis, so with δ ≠ 0 the motion is not rotation-invariant.

    A step advances time by `timestep`. The graph is fixed, and complete unless given; the weights are 1/N unless
    given. The other coefficients and `method` are those of `integrate`, and further keywords (`trajectory`, `logfile`,
    `loginterval`, `append_trajectory`) are ASE's. atoms.info carries "time" and "dirichlet_energy" into each frame.
    """

    def __init__(
        self,
        atoms: Atoms,
        edge_index: Tensor | None = None,
        weights: Weights | None = None,
        timestep: float = 0.1,
        alpha: Coefficient = 1.0,
        beta: Coefficient = 0.0,
        delta: Coefficient = 0.0,
        method: str = "dopri5",
        loginterval: int = 1,
        **kwargs: Any,
    ):
        if not 0 < timestep < math.inf:
            raise InputError(f"timestep is {timestep}. Pass a positive time.")
        if not len(atoms) or atoms.constraints:
            raise InputError("ACMP moves every atom freely. Pass one or more atoms, and `del atoms.constraints`.")
        self.atoms, self.timestep = atoms, timestep
        self.edge_index = complete_edges(len(atoms)) if edge_index is None else edge_index
        self.weights = 1 / len(atoms) if weights is None else weights
        self.alpha, self.beta, self.delta, self.method = alpha, beta, delta, method
        # Bad coefficients must be refused before ASE deletes an existing trajectory.
        self._integrate([0.0])
        super().__init__(atoms, loginterval=loginterval, **kwargs)
        self.attach(self.log, loginterval)

    def get_time(self) -> float:
        return self.nsteps * self.timestep

    def get_dirichlet_energy(self) -> float:
        x = torch.from_numpy(self.atoms.positions)
        weights = self.weights(x, self.edge_index) if callable(self.weights) else self.weights
        return dirichlet_energy(x, self.edge_index, weights).item()

    def step(self) -> None:
        self.atoms.set_positions(self._integrate([self.get_time(), self.get_time() + self.timestep])[-1].numpy())

    def irun(self, steps: int = 50) -> Iterator[bool]:
        """Yields, at the start and after each step, whether the run is over. ASE's own loop needs a calculator."""
        self.max_steps = self.nsteps + steps
        if self.nsteps == 0 and (self.trajectory is None or self._traj_is_empty()):
            self.call_observers()
        yield self.nsteps >= self.max_steps
        while self.nsteps < self.max_steps:
            self.step()
            self.nsteps += 1
            self.call_observers()
            yield self.nsteps >= self.max_steps

    def run(self, steps: int = 50) -> bool:
        return list(self.irun(steps))[-1]

    def call_observers(self) -> None:
        self.atoms.info.update(time=self.get_time(), dirichlet_energy=self.get_dirichlet_energy())
        super().call_observers()

    def log(self) -> None:
        self.logfile.write(
            f"time {self.get_time():10.4f}   Dirichlet energy {self.atoms.info['dirichlet_energy']:.6e}\n"
        )

    def todict(self) -> dict[str, Any]:
        return {"type": "acmp", "timestep": self.timestep, "method": self.method}

    @torch.no_grad()
    def _integrate(self, times: list[float]) -> Tensor:
        x = torch.from_numpy(self.atoms.positions)
        return integrate(x, self.edge_index, self.weights, times, self.alpha, self.beta, self.delta, self.method)
