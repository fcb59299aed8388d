"""The ACMP equation and its integration.

    dx_i/dt = α ⊙ Σ_j (a_ij − β_ij)(x_j − x_i) + δ ⊙ x_i ⊙ (1 − x_i²)

The sum runs over the edges j → i. An edge attracts where a_ij > β_ij and repels where a_ij < β_ij. The last term
pulls each channel into a well at +1 or −1, which stops repelling particles from flying apart.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchdiffeq import odeint

from egnn_calc.errors import InputError, suggestion
from egnn_calc.nn.checks import check_edges, check_shape

METHODS = ("euler", "rk4", "dopri5")

type Coefficient = float | Sequence[float] | Tensor
type Weights = Coefficient | Callable[[Tensor, Tensor], Tensor]


def integrate(
    x0: Tensor,
    edge_index: Tensor,
    weights: Weights,
    times: Sequence[float] | Tensor,
    alpha: Coefficient = 1.0,
    beta: Coefficient = 0.0,
    delta: Coefficient = 0.0,
    method: str = "dopri5",
    *,
    step: float = 0.01,
    tolerance: float = 1e-7,
) -> Tensor:
    """The states (len(times), N, D) that follow from x0 (N, D) at times[0]. Gradients reach x0 and all coefficients.

    edge_index (2, E): senders j, then receivers i.
    weights: a_ij, as a number or (E,); or a function (x, edge_index) → (E,) of the current state, such as `Attention`.
    alpha, delta: numbers, or (D,) for one per channel.
    beta: a number, or (E,) for one per edge.
    method: "euler" and "rk4" take steps no longer than `step`. "dopri5" chooses steps to meet `tolerance`, which is
        both relative and absolute.

    A solution that diverges raises InputError.
    """
    check_shape("x0", x0, "N", "D")
    if x0.dtype not in (torch.float32, torch.float64) or not x0.numel() or not x0.isfinite().all():
        raise InputError(
            f"x0 ({x0.dtype}, {tuple(x0.shape)}) must hold finite float32 or float64 values, at least one."
        )
    check_edges(edge_index, len(x0))
    t = torch.as_tensor(times, dtype=torch.float64, device=x0.device)
    if t.ndim != 1 or not len(t) or not t.isfinite().all() or (t.diff() <= 0).any():
        raise InputError("times must be finite and strictly increasing. Start with the time of x0, as in [0.0, 5.0].")
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. {suggestion(method, METHODS)}")
    if not (0 < step < math.inf and 0 < tolerance < math.inf):
        raise InputError(f"step is {step} and tolerance is {tolerance}. Make both positive and finite.")

    edges, channels = edge_index.shape[1], x0.shape[1]
    equation = _Equation(
        edge_index,
        weights if callable(weights) else _coefficient("weights", weights, x0, edges, "edge"),
        _coefficient("alpha", alpha, x0, channels, "channel"),
        _coefficient("beta", beta, x0, edges, "edge"),
        _coefficient("delta", delta, x0, channels, "channel"),
        step=None if method == "dopri5" else step,
        limit=torch.finfo(x0.dtype).max ** 0.25,
    )
    options = {} if method == "dopri5" else {"grid_constructor": lambda *_: _grid(t, step)}
    x = odeint(equation, x0, t, method=method, rtol=tolerance, atol=tolerance, options=options)
    equation.callback_step(t[-1], x[-1], math.inf)
    return x


def dirichlet_energy(x: Tensor, edge_index: Tensor, weights: Coefficient) -> Tensor:
    """(1/N) Σ_i Σ_j a_ij ‖x_i − x_j‖², for a state (N, D) → (), or for each of many, (..., N, D) → (...).

    It is zero when all neighbours agree. `weights` is a number or (E,).
    """
    check_shape("x", x, *["..."] * (getattr(x, "ndim", 2) - 2), "N", "D")
    check_edges(edge_index, x.shape[-2])
    j, i = edge_index
    squares = (x.index_select(-2, i) - x.index_select(-2, j)).square().sum(-1) / x.shape[-2]
    return (_coefficient("weights", weights, squares, len(i), "edge") * squares).sum(-1)


@dataclass(frozen=True)
class _Equation:
    """The right-hand side in the form that torchdiffeq calls. Below `limit`, a cube is far from overflow."""

    edge_index: Tensor
    a: Tensor | Callable[[Tensor, Tensor], Tensor]
    alpha: Tensor
    beta: Tensor
    delta: Tensor
    step: float | None
    limit: float

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        if self.step is None:
            # The adaptive solver recovers from a trial step that is far too long only if its error is finite.
            x = x.clamp(-self.limit, self.limit)
        j, i = self.edge_index
        a = self.a if isinstance(self.a, Tensor) else self.a(x, self.edge_index)
        check_shape("the weights", a, len(i))
        pull = (a - self.beta)[:, None] * (x.index_select(0, j) - x.index_select(0, i))
        return self.alpha * torch.zeros_like(x).index_add(0, i, pull) + self.delta * x * (1 - x * x)

    def callback_step(self, t: Tensor, x: Tensor, dt: Tensor | float) -> None:
        """torchdiffeq calls this before each step. A step too short to advance t means a blow-up in finite time."""
        if not (x.detach().abs().max() < self.limit and t + dt > t):
            shorter = "" if self.step is None else f" If that holds, take a step below {self.step:g}, or use dopri5."
            raise InputError(
                f"The solution diverged by t = {t.item():.4g}. Repulsion (beta above the weights) is bounded only "
                f"if delta > 0: raise delta, lower beta or stop earlier.{shorter}"
            )


def _coefficient(name: str, value: Coefficient, like: Tensor, length: int, per: str) -> Tensor:
    """`value` as (length,), in the dtype of `like`."""
    tensor = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    if tensor.shape not in ((), (length,)):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}. Pass a number, or one per {per}: ({length},).")
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity. Pass finite values.")
    return tensor.expand(length)


def _grid(times: Tensor, step: float) -> Tensor:
    """Steps that land on each of `times`: torchdiffeq would interpolate linearly, and lose RK4's order."""
    pieces = [
        torch.linspace(a, b, math.ceil((b - a) / step * (1 - 1e-9)) + 1, dtype=times.dtype)[:-1].to(times.device)
        for a, b in zip(times.tolist(), times[1:].tolist())
    ]
    return torch.cat([*pieces, times[-1:]])
