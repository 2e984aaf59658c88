"""A reduced-order model with one coordinate: a travelling pulse, which no linear mode can follow.

python examples/reduced_order.py picture.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import eigenfold

grid, centres = np.linspace(0, 1, 512), np.random.default_rng(0).uniform(0.1, 0.9, (2000, 1))
fitted, new = np.split(np.exp(-0.5 * ((grid - centres) / 0.02) ** 2), [1600])

figure = Figure((8, 3), layout="constrained")
axes = figure.subplots()
axes.plot(grid, new[0], color="0.75", linewidth=5, label="a new snapshot")
for method in ("isomap", "pca"):
    model = eigenfold.fit(fitted, method=method, n_components=1)
    back = model.reconstruct(model.project(new).coordinates)
    error = np.linalg.norm(back - new) / np.linalg.norm(new - fitted.mean(axis=0))
    print(f"Error of {method} with one coordinate: {error:.2%}")
    axes.plot(grid, back[0], label=f"{method}, from one coordinate")
axes.legend(frameon=False)
figure.savefig(sys.argv[1], dpi=80)
