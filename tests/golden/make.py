"""Store small models of every kind with their answers. Run it once for each format; commit the zip."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import eigenfold
from eigenfold_core.manifest import FORMAT

sys.path.append(str(Path(__file__).parents[1]))
from reference import s_curve, turned

KINDS = {
    "nystrom": {"clusters": 2, "standardize": True, "pca": 3},
    "subset": {"landmarks": 60, "metric": "cosine"},
    "geodesic": {"method": "isomap"},
    "barycentric": {"method": "ltsa", "metric": "periodic"},
    "median": {"method": "tsne", "perplexity": 5},
    "gram": {"method": "mds", "metric": "manhattan"},
    "linear": {"method": "pca", "metric": "correlation"},
}

rows, queries = np.split(turned(s_curve(100), 5), [90])
frame = pd.DataFrame(rows, [f"row {number}" for number in range(90)], list("abcde"))
with tempfile.TemporaryDirectory() as folder:
    for kind, settings in KINDS.items():
        model = eigenfold.fit(frame, f"{folder}/{kind}", n_components=2, n_neighbors=8, **settings)
        result = model.project(queries)
        answers = {
            "coordinates": result.coordinates,
            "novelty": result.novelty,
        }
        np.savez(
            f"{folder}/{kind}.npz", embedding=model.embedding.compute(), rows=rows, queries=queries, **answers
        )
    shutil.make_archive(str(Path(__file__).with_name(f"format-{FORMAT}")), "zip", folder)
