"""Squeezed, stretched and sheared silicon cells relax, in one batch, to the same crystal."""

from _options import parse
from ase.build import bulk
from matplotlib.figure import Figure

from egnn_calc.simulate import relax

options, picture = parse(__file__, __doc__)

starts = {"squeezed": bulk("Si", a=5.2, cubic=True), "stretched": bulk("Si", a=5.8, cubic=True)}
starts["sheared"] = bulk("Si", a=5.469, cubic=True)
starts["sheared"].set_cell([5.469, 5.469, 5.469, 90, 90, 80], scale_atoms=True)
for atoms in starts.values():
    atoms.rattle(0.05, seed=0)
results = relax("silicon", starts.values(), cell=True, fmax=1e-2 if options.quick else 1e-3)

figure = Figure(figsize=(7, 4.5), layout="constrained")
axes, lowest = figure.subplots(), min(result.energies[-1] for result in results)
for name, result in zip(starts, results):
    a, _, _, _, _, gamma = result.atoms.cell.cellpar()
    label = f"{name}: a = {a:.3f} Å, γ = {gamma:.1f}°"
    axes.plot(1e3 * (result.energies - lowest) / len(result.atoms), ".-", label=label)
    print(label)
axes.set_yscale("symlog", linthresh=0.01)
axes.set(xlabel="step", ylabel="energy above the minimum (meV/atom)", ylim=(0, None))
axes.legend()
figure.savefig(picture, dpi=110)
print(f"Saved {picture}.")
