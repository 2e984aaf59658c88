"""Features by name: lining up the columns of a query with those of the fit."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.result import Matrix, dense

LEAST_COVERAGE = 0.8


def feature_arrays(names: Sequence[str], typical: np.ndarray) -> dict[str, np.ndarray]:
    """What a projector stores: the names as JSON, and the value that stands in for a missing feature."""
    return {"names": np.frombuffer(json.dumps(list(names)).encode(), np.uint8), "typical": typical}


def names_in(arrays: Mapping[str, np.ndarray]) -> list[str] | None:
    return json.loads(arrays["names"].tobytes()) if "names" in arrays else None


@dataclass(frozen=True)
class Arrangement:
    width: int  # of the query
    sources: np.ndarray  # the query's columns that the fit knows
    targets: np.ndarray  # their places in the fit
    typical: np.ndarray

    @classmethod
    def between(cls, given: Sequence[str], fitted: list[str], typical: np.ndarray) -> "Arrangement":
        places = {name: place for place, name in enumerate(fitted)}
        sources = [column for column, name in enumerate(given) if name in places]
        for names in (fitted, [given[column] for column in sources]):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(
                    f"two features are named {repeated[0][:80]!r}, so they cannot be matched by name; "
                    "pass the columns of the fit in their order"
                )
        if len(sources) < LEAST_COVERAGE * len(fitted):
            missing = ", ".join(repr(name[:80]) for name in sorted(set(fitted) - set(given))[:3])
            raise InputError(
                f"the points have {len(sources):,} of the model's {len(fitted):,} named features, and need "
                f"{LEAST_COVERAGE:.0%}; among those missing: {missing}"
            )
        targets = [places[given[column]] for column in sources]
        return cls(len(given), np.array(sources), np.array(targets), typical)

    @property
    def coverage(self) -> float:
        return len(self.sources) / len(self.typical)

    def __call__(self, rows: Matrix) -> np.ndarray:
        arranged, known = np.tile(self.typical, (rows.shape[0], 1)), rows[:, self.sources]
        arranged[:, self.targets] = dense(known)
        return arranged
