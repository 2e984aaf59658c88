"""`eigenfold serve`: one process, or several that are replaced when they die."""

import asyncio
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from eigenfold_core.errors import EigenfoldError
from eigenfold_service import logs
from eigenfold_service.process import READY, STOP_SIGNALS, serve_until_signalled
from eigenfold_service.settings import ServerSettings
from eigenfold_service.site import Site, prepared_site

_RESTART_SECONDS = (0.1, 10.0)  # the pause doubles while replacements fail to start


def serve(store: str, settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT. It takes over the process: logs, signals, BLAS and allocator."""
    logs.log_to_stderr()
    with prepared_site(store, settings) as site:
        logs.info("starting", store=site.store, address=site.settings.listen, metrics=site.settings.metrics)
        announce = partial(logs.info, "serving", address=site.settings.listen)
        if settings.processes == 1:
            serve_until_signalled(site, 0, announce)
        else:
            asyncio.run(_supervise(site, announce))
    logs.info("stopped")


async def _supervise(site: Site, on_ready: Callable[[], None]) -> None:
    stop = asyncio.Event()
    for stop_signal in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop_signal, stop.set)
    children = [_Child(site, number) for number in range(site.settings.processes)]

    async def keep_all_running() -> None:
        await asyncio.gather(*(child.start() for child in children))
        on_ready()
        await asyncio.gather(*(child.replace_for_ever() for child in children))

    running, stopping = asyncio.create_task(keep_all_running()), asyncio.create_task(stop.wait())
    try:
        finished, _ = await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        finished.pop().result()
    finally:
        running.cancel()
        await asyncio.gather(*(child.stop() for child in children))


class _Child:
    """One place for a server process. The process drains when its input closes, as on our death."""

    def __init__(self, site: Site, number: int) -> None:
        self._site, self._number = site, number
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Return once the process is warm."""
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "eigenfold_service.process", str(self._number)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._site.counters_file],
            process_group=0,  # Ctrl-C reaches the supervisor alone, which then stops the rest
        )
        assert process.stdin and process.stdout
        process.stdin.write(self._site.model_dump_json().encode() + b"\n")
        report = (await process.stdout.readline()).decode().strip()
        if report != READY:
            status = await process.wait()
            raise EigenfoldError(report or f"a server process ended with status {status} while starting")

    async def replace_for_ever(self) -> None:
        counters, pause = self._site.counters[self._number], _RESTART_SECONDS[0]
        while self._process:
            status = await self._process.wait()
            logs.warning("process ended", process=self._process.pid, status=status)
            counters.forget_state()
            await asyncio.sleep(pause)
            counters.restarts += 1
            try:
                await self.start()
                pause = _RESTART_SECONDS[0]
            except (EigenfoldError, OSError) as error:
                logs.warning("process failed to start", cause=str(error))
                pause = min(2 * pause, _RESTART_SECONDS[1])

    async def stop(self) -> None:
        if not (self._process and self._process.stdin):
            return
        self._process.stdin.close()
        settings = self._site.settings
        try:
            await asyncio.wait_for(self._process.wait(), settings.linger_seconds + settings.grace_seconds + 5)
        except TimeoutError:
            logs.warning("process killed", process=self._process.pid)
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
