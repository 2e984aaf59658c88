"""`eigenfold serve`."""

from typing import Any

from eigenfold.cli.flags import StorePath, flags_of, given
from eigenfold_service.settings import ServerSettings


@flags_of(ServerSettings)
def serve(store: StorePath, **flags: Any) -> None:
    """Serve a store's current version over gRPC, and follow it as it changes."""
    settings = ServerSettings.parse(given(flags))
    from eigenfold_service import supervisor

    supervisor.serve(store, settings)
