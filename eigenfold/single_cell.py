"""Writing a model into AnnData, under the keys that scanpy reads. X and all else stay as they are."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from eigenfold.model import Model, over_all_times
from eigenfold_core.errors import InputError
from eigenfold_core.extras import optional
from eigenfold_core.settings import SPECTRAL
from eigenfold_workers.methods.base import sparse_rows
from eigenfold_workers.outputs import replacing

_SCANPY_KEYS = {"diffusion": "X_diffmap", "laplacian": "X_diffmap", "kernel-pca": "X_kernel_pca"}
_CLUSTERS = "eigenfold_cluster"


def annotate(model: Model, target: Any, overwrite: bool) -> list[str]:
    """`target` is AnnData, or the path of its .h5ad file or Zarr folder. Returns the keys written."""
    entries = _entries(model)
    if hasattr(target, "obs_names"):
        taken = [(part, name) for part, name in entries if name in getattr(target, part)]
        _check(model, target.obs_names, taken, overwrite)
        for (part, name), value in entries.items():
            getattr(target, part)[name] = value
    else:
        io = optional("anndata.io", "anndata")
        with _opened(Path(target)) as root:
            if "obs" not in root or root["obs"].attrs.get("encoding-version") != "0.2.0":
                raise InputError(f"{target} is not AnnData 0.8 or later; save it with a recent anndata")
            names = io.read_elem(root["obs"][root["obs"].attrs["_index"]])
            _check(model, names, [key for key in entries if "/".join(key) in root], overwrite)
            for (part, name), value in entries.items():
                if part not in root:
                    io.write_elem(root, part, {})
                io.write_elem(root[part], name, value)
                if part == "obs" and name not in (columns := list(root["obs"].attrs["column-order"])):
                    root["obs"].attrs["column-order"] = [*columns, name]
    return ["/".join(key) for key in entries]


def _check(model: Model, names: Any, taken: list[tuple[str, str]], overwrite: bool) -> None:
    ids = model.row_ids
    if len(names) != model.report.rows or (
        ids is not None and np.asarray(ids).tolist() != list(map(str, names))
    ):
        raise InputError("these are not the cells of the fit, in its order; fit them, or use project")
    if taken and not overwrite:
        raise InputError(
            f"{', '.join(map('/'.join, taken))} would be replaced; pass --overwrite if that is meant"
        )


def _entries(model: Model) -> dict[tuple[str, str], Any]:
    method, settings = model.settings.method, model.settings
    key = "obsm", _SCANPY_KEYS.get(method, f"X_{method}")
    entries: dict[tuple[str, str], Any] = {("uns", "eigenfold"): {"version": model.version, "method": method}}
    if method in SPECTRAL:  # scanpy wants unit eigenvectors, the trivial one first
        vectors = np.column_stack([np.ones(model.report.rows, np.float32), np.asarray(model.eigenvectors)])
        entries[key] = vectors / np.float32(np.sqrt(len(vectors)))
        entries["uns", "diffmap_evals"] = _as_scanpy_reads(model.eigenvalues)
        entries["obsm", "X_eigenfold"] = np.asarray(model.embedding)
        distances, connectivities = _graph(model)
        entries["obsp", "distances"], entries["obsp", "connectivities"] = distances, connectivities
        parameters = {
            "n_neighbors": (model.report.n_neighbors or 0) + 1,
            "method": "gauss",
            "metric": settings.metric,
        }
        entries["uns", "neighbors"] = {
            "connectivities_key": "connectivities",
            "distances_key": "distances",
            "params": parameters,
        }
    else:
        entries[key] = np.asarray(model.embedding)
    if settings.clusters:
        labels = [str(number) for number in range(settings.clusters)]
        entries["obs", _CLUSTERS] = optional("pandas", "anndata").Categorical.from_codes(
            np.asarray(model.clusters), labels
        )
    return entries


def _as_scanpy_reads(eigenvalues: np.ndarray) -> np.ndarray:
    """scanpy's dpt takes eigenvalues from 0.9994 up for trivial, and would lose the slowest directions.

    Such a spectrum is stored with every λ / (1 - λ) divided by one number, which leaves pseudotime as it is.
    """
    weights = over_all_times(eigenvalues)
    weights /= max(weights.max() / 1000, 1)
    return np.array([1, *(weights / (1 + weights))], np.float32)


def _graph(model: Model) -> tuple[Any, Any]:
    """Distances to each row's neighbours, and the Gaussian kernel on the fit's edges.

    A version does not store its kernel, so it is computed again from the distances.
    """
    near, distances = map(np.asarray, model.neighbors())
    (n, k), bandwidth = near.shape, model.report.bandwidth
    scale = np.full(n, bandwidth) if bandwidth else np.maximum(distances[:, (k - 1) // 2], 1e-100)
    kernel = np.maximum(np.exp(-(distances**2) / (scale[:, None] * scale[near])), 1e-30)
    if model.settings.edges == "mutual":  # by distance, as no list names the later copies of a row
        kernel[distances > distances[:, -1][near]] = 0
    given, weighed = (  # scanpy wants the older class
        sparse.csr_matrix(sparse_rows(values, near, n), dtype=np.float32, copy=True)
        for values in (distances, kernel)
    )
    return given, weighed.maximum(weighed.T)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.is_file() and path.suffix.lower() == ".h5ad":
        with replacing(path.resolve()) as copy:  # an HDF5 file does not survive an interrupted write
            shutil.copy2(path, copy)
            with optional("h5py", "anndata").File(copy, "r+") as root:
                yield root
    elif (path / "obs").is_dir():
        import zarr

        was_consolidated = zarr.open_group(path, mode="r").metadata.consolidated_metadata is not None
        yield zarr.open_group(path, mode="r+", use_consolidated=False)
        if was_consolidated:
            zarr.consolidate_metadata(path)
    else:
        raise InputError(f"{path} is not an .h5ad file or an AnnData Zarr folder; check the path")
