"""Vector features see what scalars cannot: how far off centre three marked points lie in a cloud of 100."""

import copy
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from _options import parse
from scipy.spatial.distance import cdist
from torch import nn

from egnn_calc.nn import GVP, GVPConv, join_edges, nearest_edges

PUBLISHED = {"GVP": 0.206, "scalar network": 0.871}
# Scalar and vector channels. The scalar network is wider, to have as many weights.
SIZES = {"scalar network": (25, 0), "GVP": (20, 4)}
POINTS, MARKED, BATCH = 100, 3, 16


def directions(n, rng):
    u = rng.normal(size=(n, 3))
    return u / np.linalg.norm(u, axis=1, keepdims=True)


def sample(rng):
    """Points (100, 3) at least 2 apart in a ball of radius 10, their unit vectors, their graph, and the answer."""
    x = np.empty((0, 3))
    while len(x) < POINTS:
        x = np.concatenate([x, 10 * rng.random((POINTS, 1)) ** (1 / 3) * directions(POINTS, rng)])
        x = x[~np.tril(cdist(x, x) < 2, -1).any(1)]
    x = torch.tensor(rng.permutation(x[:POINTS]), dtype=torch.float32)
    u = torch.tensor(directions(POINTS, rng), dtype=torch.float32)
    return x, u, nearest_edges(x, 10).to(torch.uint8), (x[:MARKED].mean(0) - x.mean(0)).norm()


class Network(nn.Module):
    """Three graph layers, a mean over the marked points, and a read-out. It never sees absolute positions."""

    def __init__(self, size):
        super().__init__()
        self.vectors = min(size[1], 1)
        self.embed = GVP((1, self.vectors), size, None, None)
        self.layers = nn.ModuleList(GVPConv(size, (4, self.vectors), dropout=0.0, gate=True) for _ in range(3))
        self.pooled = GVP(size, (64, 0), nn.functional.silu)
        self.out = nn.Linear(64, 1)

    def forward(self, samples):
        x, u, graphs, _ = zip(*samples)
        x, u = torch.cat(x), torch.cat(u)
        j, i = edges = join_edges([graph.long() for graph in graphs], [POINTS] * len(graphs))
        r = (x[j] - x[i]) / 4
        # Both networks get every invariant of an edge and its two unit vectors.
        edge_s = torch.stack([r.norm(dim=1), (r * u[i]).sum(1), (r * u[j]).sum(1), (u[i] * u[j]).sum(1)], dim=1)
        marked = torch.arange(len(x)) % POINTS < MARKED
        s, V = self.embed(marked[:, None].float(), u[:, None][:, : self.vectors])
        # Only the edges within reach of a marked point matter: a layer needs the senders of the layer after it.
        needed, active = marked, []
        for _ in self.layers:
            active.insert(0, needed[i].nonzero()[:, 0])
            needed = needed.index_fill(0, j[active[0]], True)
        for layer, e in zip(self.layers, active):
            s, V = layer(s, V, edges[:, e], edge_s[e], r[e, None][:, : self.vectors])
        s, V = (a[marked].unflatten(0, (len(samples), MARKED)).mean(1) for a in (s, V))
        return 4 + self.out(self.pooled(s, V)[0])[:, 0]


def answers(samples):
    return torch.stack([answer for *_, answer in samples])


@torch.no_grad()
def predict(model, samples):
    return torch.cat([model(samples[k : k + BATCH]) for k in range(0, len(samples), BATCH)])


def error(model, samples):
    """The mean squared error over the variance: 1 for a constant guess."""
    return ((predict(model, samples) - answers(samples)).square().mean() / answers(samples).var()).item()


def fit(model, train, validation, epochs):
    """The model as it was at its lowest validation error."""
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, epochs * len(train) // BATCH, pct_start=0.1)
    checkpoints = []
    for epoch in range(1, epochs + 1):
        for b in torch.randperm(len(train)).split(BATCH):
            batch = [train[k] for k in b]
            optimiser.zero_grad()
            nn.functional.mse_loss(model(batch), answers(batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
        checkpoints.append((error(model, validation), epoch, copy.deepcopy(model)))
        print(f"epoch {epoch}: validation error {checkpoints[-1][0]:.3f}", flush=True)
    return min(checkpoints)[2]


def main():
    args, picture = parse(__file__, __doc__)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    counts = (480, 64, 64) if args.quick else (16_000, 2000, 2000)
    train, validation, test = ([sample(rng) for _ in range(n)] for n in counts)
    figure, axes = plt.subplots(1, 2, figsize=(7, 3.5), sharex=True, sharey=True, layout="constrained")
    for ax, (name, size) in zip(axes, SIZES.items()):
        model = fit(Network(size), train, validation, epochs=1 if args.quick else 5)
        weights, score = sum(p.numel() for p in model.parameters()), error(model, test)
        print(f"{name}, {weights} weights: test MSE / variance {score:.3f} (published {PUBLISHED[name]})")
        ax.plot(answers(test), predict(model, test), ".", ms=2)
        ax.axline((0, 0), slope=1, color="k", lw=0.8)
        ax.set(title=f"{name}: {score:.3f}", xlabel="true distance", ylabel="predicted distance")
    figure.savefig(picture, dpi=80)
    print(f"CPU time: {time.process_time() / 60:.1f} minutes")


if __name__ == "__main__":
    main()
