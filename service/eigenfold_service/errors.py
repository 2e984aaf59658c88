"""Failed calls, and how gRPC's status codes map to eigenfold's errors."""

from grpc import StatusCode

from eigenfold_core.errors import EigenfoldError, InputError, MissingError, ResourceError
from eigenfold_service import logs

CODES = {code.value[0]: code for code in StatusCode}  # by their number on the wire


class ServiceError(EigenfoldError):
    """A call failed. `code` is its gRPC status."""

    def __init__(self, message: str, code: StatusCode = StatusCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code


class PastLimitError(ServiceError):
    """The request is too large. Unlike overload, trying again cannot help."""

    def __init__(self, message: str) -> None:
        super().__init__(message, StatusCode.RESOURCE_EXHAUSTED)


_SAME_AS_IN_PROCESS = {
    StatusCode.INVALID_ARGUMENT: InputError,
    StatusCode.NOT_FOUND: MissingError,
    StatusCode.RESOURCE_EXHAUSTED: ResourceError,
}
_REMEDIES = {
    StatusCode.UNAVAILABLE: "; check that the server is running, and that address and TLS settings match it",
    StatusCode.CANCELLED: "; the server is overloaded or stopping, or the client was closed",
    StatusCode.UNAUTHENTICATED: "; pass token= to the client, or set EIGENFOLD_TOKEN",
    StatusCode.DEADLINE_EXCEEDED: "; raise the client's timeout, or add servers",
}


def error_for(code: StatusCode, details: str | None, address: str) -> EigenfoldError:
    """What a client raises for a call that ended with `code`."""
    cause = " ".join((details or code.name).split())
    if code in _SAME_AS_IN_PROCESS:
        return _SAME_AS_IN_PROCESS[code](cause)
    return ServiceError(f"{address} answered {code.name} ({cause}){_REMEDIES.get(code, '')}", code)


def status_of(error: Exception, method: str) -> tuple[StatusCode, str]:
    """What the server tells a client. The text of an unexpected error goes to the log alone."""
    if isinstance(error, ServiceError):
        return error.code, str(error)
    if isinstance(error, InputError):
        return StatusCode.INVALID_ARGUMENT, str(error)
    logs.bug("request failed", error, method=method)
    return StatusCode.INTERNAL, "internal error; the server's log has the cause"
