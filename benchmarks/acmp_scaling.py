"""The cost of an ACMP step grows in proportion to the number of edges."""

import argparse
import time
import timeit
from functools import partial

import torch

from egnn_calc.acmp import gcn_weights, integrate

CHANNELS, DEGREE, STEPS = 3, 10, 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small graphs only")
    args = parser.parse_args()
    torch.manual_seed(0)

    print(f"Euler steps on random graphs: {CHANNELS} channels, mean degree {DEGREE}, float32, best of 5 in CPU time")
    print(f"{'edges':>10} {'ms per step':>12} {'ns per edge':>12}")
    for edges in (10**3, 10**4) if args.quick else (10**4, 10**5, 10**6):
        x = torch.randn(edges // DEGREE, CHANNELS)
        edge_index = torch.randint(len(x), (2, edges))
        weights = gcn_weights(edge_index, len(x))
        run = partial(
            integrate, x, edge_index, weights, [0, 0.1], beta=0.1, delta=1.0, method="euler", step=0.1 / STEPS
        )
        seconds = min(timeit.repeat(run, timer=time.process_time, number=1, repeat=5)) / STEPS
        print(f"{edges:>10,} {1e3 * seconds:>12.2f} {1e9 * seconds / edges:>12.1f}")


if __name__ == "__main__":
    main()
