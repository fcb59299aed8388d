"""Fused kernels for CPUs and GPUs, compiled at first use. `docs/kernels.md` explains how to read and write one.

The axes of every array, here and in `egnn_calc.nn`:

    N  owned atoms, whose energies are wanted      S  harmonics, (L + 1)²
    M  owned atoms, then halo atoms                C  channels
    E  edges                                       F  scalars
    Z  elements                                    K  rows of a spline table
"""
