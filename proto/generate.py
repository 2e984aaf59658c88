"""Write the Python stubs of the proto: `python proto/generate.py [FOLDER]`."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

PROTO = Path(__file__).parent
STUBS = PROTO.parent / "service/eigenfold_service/v1"


def generate(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [f"--{kind}_out={scratch}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", f"-I{PROTO}", *outputs, "eigenfold/v1/embedder.proto"]):
            raise SystemExit("protoc failed")
        for stub in Path(scratch, "eigenfold/v1").iterdir():
            # protoc names modules after the proto's path, but the stubs live in the service package.
            text = stub.read_text().replace("from eigenfold.v1 import", "from eigenfold_service.v1 import")
            text = text.replace("'eigenfold.v1.embedder_pb2'", "'eigenfold_service.v1.embedder_pb2'")
            (folder / stub.name).write_text(text)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else STUBS)
