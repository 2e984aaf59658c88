"""Every setting of a server, defined once for Python keywords and command-line flags."""

from pathlib import Path
from typing import Self

from pydantic import ByteSize, Field, model_validator

from eigenfold_core.settings import Section


class ServerSettings(Section):
    """Limits hold for each process."""

    listen: str = Field("127.0.0.1:50051", description="HOST:PORT for gRPC. Port 0 takes a free one.")
    metrics: str | None = Field(
        None, description="PORT (on loopback) or HOST:PORT for /metrics and /ready over HTTP."
    )
    processes: int = Field(1, ge=1, le=256, description="Processes that share the port and the model.")
    threads: int | None = Field(
        None, ge=1, le=1024, description="Threads for batches in each process. By default, the cores."
    )

    poll_seconds: float = Field(1, gt=0, description="Time between looks at the store's current version.")
    wait: bool = Field(False, description="Wait, not serving, until the store has a version that loads.")
    cached_versions: int = Field(3, ge=1, description="Versions kept loaded beside the current one.")
    cache_dir: Path | None = Field(
        None, description="Where to copy a remote store's models. By default, the temporary folder."
    )
    linger_seconds: float = Field(
        0, ge=0, description="Time to go on answering after SIGTERM, while load balancers notice."
    )
    grace_seconds: float = Field(20, ge=0, description="Time that open calls then get to finish.")

    tls_cert: Path | None = Field(None, description="PEM certificate chain. Turns TLS on.")
    tls_key: Path | None = Field(None, description="PEM key of the certificate.")
    tls_client_ca: Path | None = Field(
        None, description="PEM authorities that must sign clients' certificates."
    )
    token_file: Path | None = Field(
        None, description="Bearer tokens to accept, one a line. By default, those in EIGENFOLD_TOKEN."
    )
    allow_insecure: bool = Field(False, description="Listen beyond loopback without TLS and authentication.")
    allow_reconstruct: bool = Field(False, description="Answer Reconstruct, which reveals training rows.")

    max_message: ByteSize = Field(ByteSize(8 << 20), ge=1 << 10, le=1 << 30, description="Largest request.")
    max_rows: int = Field(16_384, ge=1, le=1 << 20, description="Most rows in a request.")
    max_queue: int = Field(64, ge=1, description="Most requests that wait for a thread or a version.")
    max_streams: int = Field(256, ge=1, description="Most open streams.")
    max_calls: int = Field(
        256, ge=1, le=1 << 14, description="Most other open calls, and most that wait to be read."
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together; pass both")
        if self.tls_client_ca and not self.tls_cert:
            raise ValueError("--tls-client-ca needs TLS; pass --tls-cert and --tls-key too")
        return self
