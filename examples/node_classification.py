"""ACMP classifies the nodes of a graph, beside an MLP and attraction alone, at short and long integration times."""

import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from _options import parse
from torch import nn

from egnn_calc.acmp import ACMPNet

CANDIDATES = {
    "MLP": [{"time": 0}],
    "ACMP, β = 0": [{"attention": True, "time": T, "step": 0.5} for T in (1, 3)],
    "ACMP, β > 0": [
        {"attention": True, "beta": 0.25, "time": 3, "step": 0.5},
        {"attention": True, "beta": 1.0, "time": 1, "step": 0.5},
        {"attention": False, "beta": 2.0, "alpha": 0.5, "time": 1, "step": 0.25},
    ],
}
DIFFUSION = {"attention": True, "delta": 0.0, "step": 0.5}


def synthetic(nodes=150, classes=3, words=60):
    """Noisy bags of words, on a graph whose edges all join different classes. One split."""
    rng = np.random.default_rng(0)
    y = np.arange(nodes) % classes
    x = rng.random((nodes, words)) < np.where(np.arange(words) % classes == y[:, None], 0.25, 0.1)
    edges = np.triu((rng.random((nodes, nodes)) < 0.05) & (y != y[:, None]))
    part = rng.integers(0, 4, (1, nodes))
    masks = {"train_mask": part < 2, "val_mask": part == 2, "test_mask": part == 3}
    return {"x": x, "y": y, "edge_index": np.argwhere(edges | edges.T).T, **masks}


def fit(graph, split, epochs, settings):
    """Validation and test accuracy in %, at the epoch that did best on validation."""
    torch.manual_seed(split)
    x, y, edges = graph["x"], graph["y"], graph["edge_index"]
    train, validation, test = (graph[f"{part}_mask"][split] for part in ("train", "val", "test"))
    model = ACMPNet(x.shape[1], int(y.max()) + 1, **settings)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.02, fused=True)
    history = []
    for epoch in range(1, epochs + 1):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model.train()(x, edges)[train], y[train]).backward()
        optimiser.step()
        if epoch % 4 == 0:
            with torch.no_grad():
                logits = model.eval()(x, edges)
            right = 100.0 * (logits.argmax(1) == y)
            loss = nn.functional.cross_entropy(logits[validation], y[validation])
            history.append((right[validation].mean().item(), -loss.item(), right[test].mean().item()))
    best = max(history, key=lambda scores: scores[:2])
    return best[0], best[2]


def main():
    args, picture = parse(__file__, __doc__, graph=".npz of x, y, edge_index and {train,val,test}_mask")
    if not (args.graph.is_file() if args.graph else args.quick):
        raise SystemExit("Give the path of a graph's .npz file, or --quick for a synthetic graph")
    name, arrays = (args.graph.stem, np.load(args.graph)) if args.graph else ("synthetic", synthetic())
    graph = {key: torch.from_numpy(value) for key, value in arrays.items()}
    graph["x"] = graph["x"].float().to_sparse()
    epochs, splits = (20, 1) if args.quick else (100, len(graph["train_mask"]))

    def scores(settings, splits):
        """(splits, 2): validation and test accuracy."""
        return np.array([fit(graph, split, epochs, settings) for split in range(splits)])

    rows = {}
    for label, candidates in CANDIDATES.items():
        runs = [(scores(settings, splits), settings) for settings in candidates]
        result, settings = max(runs, key=lambda run: run[0][:, 0].mean())
        (validation, test), spread = result.mean(0), result[:, 1].std()
        print(f"{label:12} validation {validation:.1f}%, test {test:.1f} ± {spread:.1f}%  {settings}", flush=True)
        rows[label] = validation, settings
    chosen = max(("ACMP, β = 0", "ACMP, β > 0"), key=lambda label: rows[label][0])
    print(f"Chosen on validation: {chosen}")

    # Long times are slow, so take only as many splits as give 200 test nodes.
    splits = min(splits, int(np.ceil(200 / graph["test_mask"][0].sum().item())))
    times = (1, 4) if args.quick else (1, 4, 16)
    figure, ax = plt.subplots(figsize=(4.5, 3.2), layout="constrained")
    for label, settings in {chosen: rows[chosen][1], "diffusion, β = δ = 0": DIFFUSION}.items():
        accuracy = [scores(settings | {"time": T}, splits)[:, 1].mean() for T in times]
        print(
            f"{label}, over {splits} of the splits:", ", ".join(f"{a:.1f}% at T = {T}" for T, a in zip(times, accuracy))
        )
        ax.semilogx(times, accuracy, "o-", label=label)
    ax.set(title=name, xlabel="integration time T", ylabel="test accuracy (%)")
    ax.legend()
    figure.savefig(picture, dpi=80)
    print(f"CPU time: {time.process_time() / 60:.1f} minutes")


if __name__ == "__main__":
    main()
