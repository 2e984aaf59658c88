"""Compile the kernels by running small fits, so that no server or worker has to when it starts."""

import tempfile

import numpy as np
from scipy import sparse

import eigenfold

rng = np.random.default_rng(0)
for dtype in (np.float32, np.float64):
    # Enough rows and dimensions for the approximate search and its refinement.
    rows = rng.normal(size=(12_000, 16)).astype(dtype)
    with tempfile.TemporaryDirectory() as store:
        eigenfold.fit(rows[200:], store, n_components=2, landmarks=2000, workers=2)
        eigenfold.refit(store, rows[:-200], promote=True, workers=2).project(rows[:2])
    for method in ("diffusion", "pca"):
        eigenfold.fit(rows[:1000], method=method, n_components=2).project(rows[:2])
    eigenfold.fit(sparse.csr_array(rows[:500]), method="isomap", n_components=2)
eigenfold.fit(sparse.random_array((100, 3000), rng=0), method="pca", n_components=2)
eigenfold.fit(rows[:100], method="mds", metric="manhattan", n_components=2)
eigenfold.fit(rng.normal(size=(1100, 256)), n_components=2)  # wide enough for codes

# Many tight groups, which the solver treats as traps.
eigenfold.fit(
    rng.normal(size=(1000, 10)).repeat(24, axis=0) + rng.normal(size=(24_000, 10)) / 3, n_components=2
)

# A thin manifold, which the solver takes in float64.
eigenfold.fit(np.linspace(0, 1, 40_000)[:, None] ** [1, 2], n_components=2)
