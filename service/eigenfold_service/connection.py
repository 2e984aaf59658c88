"""What the blocking and the asyncio client share: channel settings, requests and errors."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import grpc
import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.result import Matrix, Projection, is_sparse, named_rows
from eigenfold_service import wire
from eigenfold_service.addresses import is_loopback
from eigenfold_service.credentials import TOKEN_VARIABLE, PathLike, bearer, read_authority, read_identity
from eigenfold_service.errors import CODES, error_for
from eigenfold_service.v1 import embedder_pb2 as pb
from eigenfold_service.v1.embedder_pb2_grpc import EmbedderStub

PIECES_IN_FLIGHT = 4  # enough that the server never waits for the network
_PIECE_ROWS, _PIECE_BYTES = 16_384, 4 << 20
_ENVELOPE_BYTES = 256  # all of a request but its values

_RETRIES = {
    "name": [
        {"service": wire.SERVICE, "method": method} for method in ("ProjectBatch", "Reconstruct", "GetModel")
    ],
    "retryPolicy": {
        "maxAttempts": 5,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 2,
        # gRPC's core says CANCELLED for a call that it drops unread, in a flood or at shutdown.
        "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED"],
    },
}
_OPTIONS = {
    "grpc.service_config": json.dumps({"methodConfig": [_RETRIES]}),
    "grpc.per_rpc_retry_buffer_size": 2 * _PIECE_BYTES,  # a larger request is never retried
    "grpc.max_receive_message_length": 256 << 20,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,  # server processes share connections out, not calls
}


@dataclass(frozen=True)
class ModelInfo:
    """What a version expects and returns, and what its server allows."""

    version: str
    created: datetime
    method: str
    metric: str
    n_features: int
    n_components: int
    eigenvalues: list[float]
    fitted_rows: int
    projection_error: float
    current_version: str
    servable_versions: list[str]
    max_rows: int
    max_message_bytes: int
    feature_names: list[str]
    n_clusters: int
    max_sparse_rows: int

    @classmethod
    def unpack(cls, message: pb.GetModelResponse) -> "ModelInfo":
        fields = {name: getattr(message, name) for name in cls.__dataclass_fields__}
        fields["created"] = datetime.fromisoformat(message.created)
        fields |= {name: list(fields[name]) for name in ("eigenvalues", "servable_versions", "feature_names")}
        return cls(**fields)

    def piece_bytes(self, names: list[str] | None) -> int:
        """How many bytes of rows to send in one request."""
        named = sum(len(name.encode()) + 4 for name in names or ())
        return min(_PIECE_BYTES, self.max_message_bytes - _ENVELOPE_BYTES) - named

    def piece_rows(self, rows: Matrix, names: list[str] | None = None) -> int:
        """How many of `rows` to send dense in one request."""
        row_bytes = max(1, rows.shape[1]) * wire.wire_dtype(rows).itemsize
        return max(1, min(_PIECE_ROWS, self.max_rows, self.piece_bytes(names) // row_bytes))


class Connection:
    _grpc: Any  # the module that makes channels: grpc or grpc.aio

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        timeout: float | None = 60,
        token: str | None = None,
        tls: bool = False,
        tls_ca: PathLike | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        allow_insecure: bool = False,
    ) -> None:
        """Connect on first use.

        timeout: seconds for each request, its retries included. Streams have none.
        token: a bearer token; by default, that in EIGENFOLD_TOKEN.
        tls: encrypt, trusting the public authorities. Any of the next three implies it.
        tls_ca: a PEM file of the authorities to trust instead.
        tls_cert, tls_key: this client's PEM files, for mutual TLS.
        allow_insecure: send the token to another machine even without TLS.
        """
        if (tls_cert is None) != (tls_key is None):
            raise InputError("tls_cert and tls_key go together; pass both")
        tls = tls or tls_ca is not None or tls_cert is not None
        token = (os.environ.get(TOKEN_VARIABLE, "") if token is None else token).strip()  # a file's newline
        if token and not (tls or allow_insecure or is_loopback(address)):
            raise InputError(
                f"the token would reach {address} unencrypted; pass tls=True or allow_insecure=True"
            )
        self.address = address
        self._metadata = (("authorization", bearer(token)),) if token else None
        self._call_options: dict[str, Any] = {"timeout": timeout, "metadata": self._metadata}
        self._limits: ModelInfo | None = None

        options = [*_OPTIONS.items(), ("grpc.enable_http_proxy", not is_loopback(address))]
        if tls:
            identity = read_identity(tls_cert, tls_key) if tls_cert and tls_key else (None, None)
            trust = grpc.ssl_channel_credentials(read_authority(tls_ca) if tls_ca else None, *identity)
            self._channel = self._grpc.secure_channel(address, trust, options)
        else:
            self._channel = self._grpc.insecure_channel(address, options)
        self._stub = EmbedderStub(self._channel)

    def _fits_one_request(self, rows: Matrix, names: list[str] | None) -> bool:
        limits = self._limits  # read once, as another thread may forget them
        return limits is not None and not is_sparse(rows) and rows.shape[0] <= limits.piece_rows(rows, names)

    def _model_from(self, response: pb.GetModelResponse) -> ModelInfo:
        self._limits = model = ModelInfo.unpack(response)
        return model

    def _projection_from(self, response: pb.ProjectStreamResponse) -> Projection:
        if response.HasField("refusal"):
            code = CODES.get(response.refusal.code, grpc.StatusCode.UNKNOWN)
            raise error_for(code, response.refusal.message, self.address)
        return wire.unpack_projection(response.projection)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._limits = None  # the server may have restarted with lower ones
            raise error_for(error.code(), error.details(), self.address) from None


def batch_request(
    rows: Matrix, version: str | None, names: list[str] | None = None, t: float | None = None
) -> pb.ProjectBatchRequest:
    return pb.ProjectBatchRequest(rows=wire.pack_rows(rows, names), version=version, t=t)


def batch_requests(
    rows: Matrix, names: list[str] | None, model: ModelInfo, t: float | None
) -> Iterator[pb.ProjectBatchRequest]:
    """Requests within the server's limits. All name one version, so a swap cannot split the answer."""
    if is_sparse(rows) and model.max_sparse_rows and 2 * rows.nnz < math.prod(rows.shape):
        for piece in _sparse_pieces(rows, model.piece_bytes(names), min(_PIECE_ROWS, model.max_sparse_rows)):
            packed = wire.pack_sparse_rows(piece, names)
            yield pb.ProjectBatchRequest(sparse_rows=packed, version=model.version, t=t)
        return
    size = model.piece_rows(rows, names)
    for start in range(0, max(rows.shape[0], 1), size):
        yield batch_request(rows[start : start + size], model.version, names, t)


def _sparse_pieces(rows: Matrix, most_bytes: int, most_rows: int) -> Iterator[Matrix]:
    before, start = np.append(0, wire.sparse_row_bytes(rows).cumsum()), 0
    while start < rows.shape[0]:
        fitting = np.searchsorted(before, before[start] + most_bytes, "right") - 1 - start
        stop = start + max(1, min(int(fitting), most_rows))
        yield rows[start:stop]
        start = stop


def reconstruct_requests(coordinates: np.ndarray, model: ModelInfo) -> Iterator[pb.ReconstructRequest]:
    """The same, sized by their answers."""
    size = model.piece_rows(np.empty((0, max(model.n_features, model.n_components))))
    for start in range(0, max(len(coordinates), 1), size):
        yield pb.ReconstructRequest(
            coordinates=wire.pack_rows(coordinates[start : start + size]), version=model.version
        )


def stream_request(points: Any, version: str | None, t: float | None = None) -> pb.ProjectStreamRequest:
    return pb.ProjectStreamRequest(rows=wire.pack_rows(*named_rows(points)), version=version, t=t)
