"""Four EGNN layers learn where five charged particles will be, 1000 time steps ahead."""

import copy
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from _options import parse
from torch import nn

from egnn_calc.nn import EGNNLayer, complete_edges, join_edges

PUBLISHED = 0.0071
BATCH = 100


def simulate(runs, rng, dt=0.001):
    """Charges (runs, 5), velocities at step 3000 (runs, 5, 3), and paths from there to step 4000 (runs, 21, 5, 3)."""
    q = rng.choice([-1.0, 1.0], (5, runs))
    x, v = rng.normal(size=(2, 3, 5, runs))
    v *= 0.5 / np.linalg.norm(v, axis=0)
    i, j = np.triu_indices(5, 1)
    pairs, qq = np.eye(5)[i] - np.eye(5)[j], q[i] * q[j]
    path = []
    for step in range(4001):
        if step == 3000:
            start_v = v.T.copy()
        if step >= 3000 and step % 50 == 0:
            path.append(x.T.copy())
        r = pairs @ x
        d2 = (r * r).sum(0)
        v += dt * (pairs.T @ (r * (qq / (d2 * np.sqrt(d2))))).clip(-100, 100)
        x += dt * v
    return [torch.tensor(a, dtype=torch.float32) for a in (q.T, start_v, np.stack(path, axis=1))]


class Forecaster(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Linear(1, width)
        self.layers = nn.ModuleList(EGNNLayer(width, edge_features=4, velocity=True) for _ in range(4))
        self.edges = join_edges([complete_edges(5)] * BATCH, [5] * BATCH)

    def forward(self, q, x, v):
        """Final positions (BATCH, 5, 3)."""
        q, x, v = q.flatten(), x.flatten(0, 1), v.flatten(0, 1)
        j, i = self.edges
        r, u = x[i] - x[j], v[i] - v[j]
        # The last two say whether a pair is heading for a close encounter, which distances alone cannot.
        edge_attr = torch.stack([q[i] * q[j], r.norm(dim=1), u.norm(dim=1), (r * u).sum(1) / r.norm(dim=1)], dim=1)
        h = self.embed(v.norm(dim=1, keepdim=True))
        for layer in self.layers:
            h, x, _ = layer(h, x, self.edges, edge_attr, v=v)
        return x.unflatten(0, (BATCH, 5))


@torch.no_grad()
def predict(model, q, v, path):
    return torch.cat([model(q[b], path[b, 0], v[b]) for b in torch.arange(len(q)).split(BATCH)])


def mse(model, q, v, path):
    return (predict(model, q, v, path) - path[:, -1]).square().mean().item()


def fit(train, validation, epochs):
    """The model as it was at its lowest validation error."""
    q, v, path = train
    model = Forecaster()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.15, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, epochs * len(q) // BATCH, pct_start=0.1)
    checkpoints = []
    for epoch in range(1, epochs + 1):
        for b in torch.randperm(len(q)).split(BATCH):
            # A few close encounters are unpredictable, and their squared errors would drown the other gradients.
            loss = nn.functional.smooth_l1_loss(model(q[b], path[b, 0], v[b]), path[b, -1], beta=0.05)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
        if epoch % 10 == 0:
            checkpoints.append((mse(model, *validation), epoch, copy.deepcopy(model)))
            print(f"epoch {epoch}: validation MSE {checkpoints[-1][0]:.4f}", flush=True)
    return min(checkpoints)[2]


def draw(paths, charges, predicted, file):
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
    for ax, path, q, end in zip(axes, paths, charges, predicted):
        for k in range(5):
            ax.plot(*path[:, k, :2].T, "o-", markevery=[-1], mfc="none", ms=9, color="C3" if q[k] > 0 else "C0")
        ax.plot(*end[:, :2].T, "k+")
        ax.set(xlabel="x", ylabel="y")
        ax.set_aspect("equal", adjustable="datalim")
    figure.suptitle("The first three test runs: true paths (red +1, blue −1) end at ○, and the EGNN predicts +")
    figure.savefig(file, dpi=80)


def main():
    args, picture = parse(__file__, __doc__)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    train, validation, test = (simulate(n, rng) for n in ((300, 100, 100) if args.quick else (3000, 2000, 2000)))
    model = fit(train, validation, epochs=10 if args.quick else 200)

    q, v, path = test
    print(f"Test MSE: EGNN {mse(model, *test):.4f} (published {PUBLISHED})")
    print(f"Test MSE: straight lines {(path[:, 0] + v - path[:, -1]).square().mean():.4f}")
    print(f"CPU time: {time.process_time() / 60:.1f} minutes")
    draw(path, q, predict(model, *test), picture)


if __name__ == "__main__":
    main()
