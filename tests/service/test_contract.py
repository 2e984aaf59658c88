"""The proto, its stubs, and callers that know nothing else."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from service.harness import PATIENCE, ROOT, WIDTH, points


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_stubs_match_the_proto(tmp_path):
    pytest.importorskip("grpc_tools")
    output_of(sys.executable, ROOT / "proto/generate.py", tmp_path)
    committed = (ROOT / "service/eigenfold_service/v1").glob("embedder*")
    assert {stub.name: stub.read_text() for stub in committed} == {
        stub.name: stub.read_text() for stub in tmp_path.iterdir()
    }, "run `python proto/generate.py`"


@needs("buf")
def test_the_proto_passes_buf_lint():
    assert output_of("buf", "lint", ROOT / "proto") == ""


@needs("grpcurl")
def test_grpcurl_calls_it_through_reflection(server, version):
    def grpcurl(method, request):
        return json.loads(
            output_of("grpcurl", "-plaintext", "-d", json.dumps(request), server.address, method)
        )

    assert "eigenfold.v1.Embedder" in output_of("grpcurl", "-plaintext", server.address, "list").split()
    assert grpcurl("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    answer = grpcurl("eigenfold.v1.Embedder/Project", {"point": points(1)[0].tolist()})
    np.testing.assert_allclose(answer["coordinates"], version.answer(points(1))[0], rtol=1e-5)
    assert answer["version"] == version.name


@needs("node")
@pytest.mark.skipif(
    not (ROOT / "examples/node/node_modules").exists(), reason="needs `npm install` in examples/node"
)
def test_the_node_example_calls_the_service(server, version):
    lines = output_of("node", ROOT / "examples/node/client.js", server.address).splitlines()
    answers = {method: json.loads(text) for method, text in (line.split(" ", 1) for line in lines)}
    expected = version.answer(np.outer([1, 2], np.ones(WIDTH)))
    assert answers["GetModel"] == {"version": version.name, "nFeatures": WIDTH}
    np.testing.assert_allclose(answers["Project"]["coordinates"], expected[0], rtol=1e-5)
    assert [row["ok"] for row in answers["ProjectBatch"]] == [True, True, False]
    np.testing.assert_allclose(
        [row["coordinates"] for row in answers["ProjectBatch"][:2]], expected, rtol=1e-5
    )
    assert answers["ProjectStream"] == {f"point-{i}": row for i, row in enumerate(answers["ProjectBatch"])}
