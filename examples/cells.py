"""Pseudotime along two lineages of blood cells.

    python examples/cells.py paul15.npz picture.png

The file holds `X` (cells x genes, raw counts), `celltype`, and a reference `pseudotime` and
`lineage_weight` for each lineage.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse
from scipy.stats import spearmanr

import eigenfold

data = np.load(sys.argv[1])
totals = data["X"].sum(axis=1, keepdims=True)
expression = sparse.csr_array(np.log1p(data["X"] / totals * np.median(totals)))

model = eigenfold.fit(expression, pca=50, n_components=9)
earliest = data["pseudotime"].mean(axis=1)
times = model.pseudotime(earliest <= np.quantile(earliest, 0.02)).compute()

for lineage, (reference, weight) in enumerate(
    zip(data["pseudotime"].T, data["lineage_weight"].T, strict=True)
):
    agreement = spearmanr(times[weight > 0.9], reference[weight > 0.9]).statistic
    print(f"Spearman on lineage {lineage + 1}: {agreement:.3f}")

figure = Figure((11, 4), layout="constrained")
left, right = figure.subplots(1, 2)
model.plot(data["celltype"], (1, 2), left).set_title("Cell type")
model.plot(times, (1, 2), right).set_title("Pseudotime")
figure.savefig(sys.argv[2], dpi=80)
