"""Equivariant layers as published, builders for their graphs, and in `model` the energy model of the potential."""

from egnn_calc.nn.edges import complete_edges, cutoff_edges, join_edges, nearest_edges
from egnn_calc.nn.egnn import EGNNLayer
from egnn_calc.nn.gvp import GVP, GVPConv

__all__ = ["GVP", "EGNNLayer", "GVPConv", "complete_edges", "cutoff_edges", "join_edges", "nearest_edges"]
