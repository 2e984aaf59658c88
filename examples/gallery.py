"""Every method on five shapes, failures included: python examples/gallery.py picture.png"""

import sys

import numpy as np
from matplotlib.figure import Figure

import eigenfold

METHODS = ["pca", "kernel-pca", "isomap", "lle", "ltsa", "diffusion", "tsne", "umap"]
rng, n = np.random.default_rng(0), 2500

turn, height = np.pi * np.sqrt(rng.uniform(1.5**2, 4.5**2, n)), rng.uniform(0, 21, n)
roll = np.column_stack([turn * np.cos(turn), height, turn * np.sin(turn)])
is_kept = (np.abs(turn - 10) > 1.5) | (np.abs(height - 10.5) > 6)
sphere = rng.normal(size=(n, 3))
sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
label = rng.integers(6, size=n)
SHAPES = {
    "roll": (roll, turn),
    "roll with a hole": (roll[is_kept], turn[is_kept]),
    "noisy roll": (roll + 0.9 * rng.normal(size=roll.shape), turn),
    "sphere": (sphere, sphere[:, 2]),
    "clusters": (1.3 * rng.normal(size=(6, 10))[label] + rng.normal(size=(n, 10)), label),
}

figure = Figure((1.6 * len(METHODS), 1.6 * len(SHAPES)), layout="constrained")
grid = figure.subplots(len(SHAPES), len(METHODS), subplot_kw={"xticks": [], "yticks": []})
for line, (shape, (rows, colours)) in zip(grid, SHAPES.items(), strict=True):
    line[0].set_ylabel(shape)
    for axes, top, method in zip(line, grid[0], METHODS, strict=True):
        embedding = eigenfold.fit(rows, method=method, n_components=2).embedding.compute()
        axes.scatter(*embedding.T, c=colours, s=2, linewidths=0, cmap="turbo")
        top.set_title(method)
figure.savefig(sys.argv[1], dpi=80)
