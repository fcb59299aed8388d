"""Allen-Cahn message passing (Wang, Yi, Liu, Wang and Jin 2023): particles on a graph that attract and repel."""

from egnn_calc.acmp.dynamics import ACMPDynamics
from egnn_calc.acmp.equation import dirichlet_energy, integrate
from egnn_calc.acmp.network import ACMPNet
from egnn_calc.acmp.regimes import Regime, animate_regimes, simulate_regimes
from egnn_calc.acmp.weights import Attention, gcn_weights

__all__ = [
    "ACMPDynamics",
    "ACMPNet",
    "Attention",
    "Regime",
    "animate_regimes",
    "dirichlet_energy",
    "gcn_weights",
    "integrate",
    "simulate_regimes",
]
