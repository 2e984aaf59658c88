"""Who may call the server."""

import hmac
import os
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from eigenfold_core.errors import InputError
from eigenfold_service.addresses import is_loopback
from eigenfold_service.credentials import TOKEN_VARIABLE, bearer, read_authority, read_file, read_identity
from eigenfold_service.metrics import METHODS, Counters
from eigenfold_service.settings import ServerSettings


class Access:
    """The server's TLS credentials and tokens. Settings that would expose the model are refused."""

    def __init__(self, settings: ServerSettings) -> None:
        self.headers = [bearer(token).encode() for token in _tokens(settings)]
        self.tls = _tls(settings)
        protected = self.tls is not None and (self.headers or settings.tls_client_ca)
        if not (protected or settings.allow_insecure or is_loopback(settings.listen)):
            raise InputError(
                f"{settings.listen} is open to other machines; pass --tls-cert and --tls-key with "
                "--token-file or --tls-client-ca, or accept the risk with --allow-insecure"
            )


class TokenCheck(grpc.ServerInterceptor):
    """Turns a call away before its request is read. Health stays open, since probes carry no token."""

    def __init__(self, headers: list[bytes], counters: Counters) -> None:
        self._headers = headers
        self._counters = counters

    def intercept_service(self, continuation: Callable[[Any], Any], call: Any) -> Any:
        if call.method.startswith("/grpc.health.v1.Health/") or self._accepts(call.invocation_metadata):
            return continuation(call)
        if (method := call.method.rpartition("/")[2]) in METHODS:
            self._counters.count_request(method, 0, failure=grpc.StatusCode.UNAUTHENTICATED)
        return grpc.stream_stream_rpc_method_handler(_turn_away)

    def _accepts(self, metadata: Any) -> bool:
        scheme, _, token = dict(metadata).get("authorization", "").partition(" ")
        offered = f"{scheme.capitalize()} {token}".encode(errors="replace")
        return any(hmac.compare_digest(offered, header) for header in self._headers)


def _turn_away(_: Any, context: grpc.ServicerContext) -> NoReturn:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong; send `authorization: Bearer TOKEN`"
    )


def _tokens(settings: ServerSettings) -> list[str]:
    if settings.token_file:
        source, text = str(settings.token_file), read_file(settings.token_file).decode(errors="replace")
    elif TOKEN_VARIABLE in os.environ:
        source, text = TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE]
    else:
        return []
    # An empty secret is a mistake, never a wish for an open server.
    if not text.strip():
        raise InputError(f"{source} holds no token; put one in it, or leave it out")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _tls(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    authority = read_authority(settings.tls_client_ca) if settings.tls_client_ca else None
    identity = read_identity(settings.tls_cert, settings.tls_key)
    return grpc.ssl_server_credentials([identity], authority, require_client_auth=authority is not None)
