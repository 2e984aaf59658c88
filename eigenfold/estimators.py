"""scikit-learn estimators, with its parameter names and its scaling of the coordinates."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from eigenfold import api
from eigenfold.model import Model
from eigenfold_core.errors import InputError
from eigenfold_core.result import Projection

_OURS = {"n_clusters": "clusters", "n_jobs": "workers", "random_state": "seed"}
_NOT_IN_MEMORY = ("pathlib", "dask", "zarr")


class _Estimator(BaseEstimator):
    """Every estimator also takes `n_jobs`, `random_state` and `options`, a dict of other keywords of `fit`.

    X may be a path, or a Zarr or Dask array, too. The fitted `eigenfold.Model` is `model_`.
    """

    _method: str
    model_: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _settings(self, n_rows: int | None, n_features: int | None) -> dict[str, Any]:
        """The keywords of `fit`. The shape is known where X is in memory."""
        given = self.get_params(deep=False)
        options = given.pop("options") or {}
        settings = {_OURS.get(name, name): value for name, value in given.items() if value is not None}
        if settings.get("workers", 1) < 1:
            del settings["workers"]
        if not isinstance(settings.get("seed", 0), int | np.integer):
            settings["seed"] = int(check_random_state(settings["seed"]).randint(2**31))
        if n_rows and isinstance(k := settings.get("n_neighbors"), int | np.integer) and k >= n_rows > 2:
            warnings.warn(f"n_neighbors is cut to {n_rows - 1}, as there are {n_rows} rows", stacklevel=4)
            settings["n_neighbors"] = n_rows - 1
        return {"method": self._method} | settings | options

    def _fit(self, X: Any) -> None:
        if isinstance(X, str) or type(X).__module__.startswith(_NOT_IN_MEMORY):
            self.model_ = api.fit(X, **self._settings(None, None))
            self.n_features_in_ = self.model_.manifest.input.features
        else:
            rows = validate_data(self, X, accept_sparse="csr", ensure_min_samples=3)
            self.model_ = api.fit(rows, **self._settings(*rows.shape))

    def _project(self, X: Any) -> Projection:
        check_is_fitted(self)
        result = self.model_.project(validate_data(self, X, accept_sparse="csr", reset=False))
        if not result.ok.all():
            raise InputError(f"row {result.ok.argmin()} has no direction, which the metric needs; remove it")
        return result


class _Embedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(X)
        self._n_features_out, self.eigenvalues_ = self.model_.settings.n_components, self.model_.eigenvalues
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).embedding_

    def transform(self, X: Any) -> np.ndarray:
        return self._project(X).coordinates.astype(np.float64) * self._unit

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.reconstruct(check_array(X) / self._unit)

    @property
    def embedding_(self) -> np.ndarray:
        """The fitted rows' coordinates, read from the model."""
        return np.asarray(self.model_.embedding, np.float64) * self._unit

    @property
    def _unit(self) -> float:
        return 1


class DiffusionMap(_Embedding):
    _method = "diffusion"

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_neighbors: int | str = 15,
        metric: str = "euclidean",
        bandwidth: float | str = "adaptive",
        alpha: float = 1,
        t: float = 1,
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.n_neighbors, self.metric = n_components, n_neighbors, metric
        self.bandwidth, self.alpha, self.t = bandwidth, alpha, t
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options


class _OnGraph(_Embedding):
    def __init__(
        self,
        n_components: int = 2,
        *,
        n_neighbors: int | str = 15,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.n_neighbors, self.metric = n_components, n_neighbors, metric
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options


class LaplacianEigenmap(_OnGraph):
    _method = "laplacian"


class Isomap(_OnGraph):
    _method = "isomap"


class UMAP(_OnGraph):
    _method = "umap"


class LocallyLinearEmbedding(_Embedding):
    """`method` is "standard" or "ltsa". Columns have unit length, as in scikit-learn."""

    _method = "lle"

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_neighbors: int = 15,
        method: str = "standard",
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.n_neighbors, self.method = n_components, n_neighbors, method
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options

    def _settings(self, n_rows: int | None, n_features: int | None) -> dict[str, Any]:
        if self.method not in ("standard", "ltsa"):
            raise InputError(f"method cannot be {self.method!r}: use standard or ltsa")
        return super()._settings(n_rows, n_features) | {"method": self.method.replace("standard", "lle")}

    @property
    def _unit(self) -> float:
        return 1 / math.sqrt(self.model_.report.rows)


class TSNE(_Embedding):
    _method = "tsne"

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.perplexity, self.metric = n_components, perplexity, metric
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options


class PCA(_Embedding):
    _method = "pca"

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components = n_components
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options

    @property
    def explained_variance_(self) -> np.ndarray:
        return self.model_.eigenvalues

    @property
    def mean_(self) -> np.ndarray:
        return self.model_.reconstruct(np.zeros(self.n_components))[0]

    @property
    def components_(self) -> np.ndarray:
        return self.model_.jacobian(self.mean_)[0]


class ClassicalMDS(_Embedding):
    _method = "mds"

    def __init__(
        self,
        n_components: int = 2,
        *,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.metric = n_components, metric
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


class KernelPCA(_Embedding):
    """`kernel` is "rbf", exp(-gamma d²), or "linear". By default gamma is 1 over the number of features."""

    _method = "kernel-pca"

    def __init__(
        self,
        n_components: int = 2,
        *,
        kernel: str = "rbf",
        gamma: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components, self.kernel, self.gamma = n_components, kernel, gamma
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options

    def _settings(self, n_rows: int | None, n_features: int | None) -> dict[str, Any]:
        settings = super()._settings(n_rows, n_features)
        kernel, gamma = settings.pop("kernel"), settings.pop("gamma", n_features and 1 / n_features)
        if kernel not in ("rbf", "linear") or not (gamma is None or gamma > 0):
            raise InputError(
                f"kernel cannot be {kernel!r} with gamma {gamma}: use linear, or rbf with gamma above 0"
            )
        if kernel == "linear":
            return settings | {"method": "pca"}
        return {"bandwidth": gamma**-0.5, **settings} if gamma else settings


class SpectralClustering(ClusterMixin, _Estimator):
    """Unlike scikit-learn's, it can `predict` the cluster of a new row."""

    _method = "laplacian"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_neighbors: int | str = 15,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        random_state: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_clusters, self.n_neighbors, self.metric = n_clusters, n_neighbors, metric
        self.n_jobs, self.random_state, self.options = n_jobs, random_state, options

    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(X)
        self.labels_ = np.asarray(self.model_.clusters)
        return self

    def predict(self, X: Any) -> np.ndarray | None:
        return self._project(X).clusters

    def _settings(self, n_rows: int | None, n_features: int | None) -> dict[str, Any]:
        return {"n_components": max(self.n_clusters - 1, 1)} | super()._settings(n_rows, n_features)
