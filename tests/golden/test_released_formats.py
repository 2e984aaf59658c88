"""What a released format stored opens whole, answers as it did, and can be re-fitted."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import eigenfold
from eigenfold_core.manifest import FORMAT


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_stored_models_answer_as_they_did(number, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{number}.zip"), tmp_path)
    kinds = sorted(tmp_path.glob("*.npz"))
    assert len(kinds) >= 7
    for kind in kinds:
        model, expected = eigenfold.load(kind.with_suffix("")), np.load(kind)
        result = model.project(expected["queries"])
        np.testing.assert_allclose(result.coordinates, expected["coordinates"], atol=1e-4, err_msg=kind.stem)
        np.testing.assert_allclose(result.novelty, expected["novelty"], rtol=1e-3, err_msg=kind.stem)
        np.testing.assert_array_equal(model.embedding, expected["embedding"])
        assert model.feature_names == list("abcde") and model.row_ids[89].compute() == "row 89"
    rows = np.load(tmp_path / "nystrom.npz")["rows"]
    assert eigenfold.refit(tmp_path / "nystrom", rows[1:]).report.drift.after < 0.2
