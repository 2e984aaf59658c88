"""Collective variables and a free-energy surface of alanine dipeptide.

    python examples/molecule.py ala2.npz picture.png

The file holds `X` (frames x heavy-atom distances), `psi` (radians) and `traj` (the run, 0 to 9).
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsRegressor

import eigenfold

data = np.load(sys.argv[1])
frames, psi, is_fitted = data["X"], data["psi"], data["traj"] < 8

model = eigenfold.fit(frames[is_fitted], n_components=2)
fitted, new = model.embedding.compute(), model.project(frames[~is_fitted]).coordinates

angle = np.column_stack([np.cos(psi), np.sin(psi)])
predicted = KNeighborsRegressor(10).fit(fitted, angle[is_fitted]).predict(new)
score = r2_score(angle[~is_fitted], predicted, multioutput="variance_weighted")
print(f"R² of psi from two coordinates, on two new runs: {score:.3f}")
print("Gradients for a biasing force:", model.jacobian(frames[0]).shape)

figure = Figure((10, 4), layout="constrained")
left, right = figure.subplots(1, 2)
model.plot(psi[is_fitted], (1, 2), left).set_title("Frames, coloured by psi")
counts, across, up = np.histogram2d(*fitted.T, bins=70)
energy = -np.ma.log(counts.T / counts.max())
figure.colorbar(right.pcolormesh(across, up, energy, cmap="magma"), label="kT")
right.set(title="Free energy", xlabel="component 1")
figure.savefig(sys.argv[2], dpi=80)
