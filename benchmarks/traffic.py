"""Network traffic of a fit on four workers that share only S3: python -m benchmarks.traffic

It borrows the tests' S3 server, which needs SeaweedFS, and their counting relay. All is on loopback.
"""

import logging
import os
import sys
from collections import Counter
from pathlib import Path

import zarr
from distributed import Client, LocalCluster

import eigenfold
from benchmarks.inputs import path_of
from benchmarks.measure import print_header, print_machine, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from s3_server import BUCKET, S3Server
from scale.relay import Relay

WORKERS = 4


class Meter(logging.Handler):
    """What passed the relay in each stage, and by the end of each of the solver's rounds."""

    def __init__(self, relay: Relay, client: Client) -> None:
        super().__init__()
        self.stages: dict[str, Counter] = {}
        self.rounds: list[tuple[int, Counter]] = []
        self._relay, self._client, self._before = relay, client, Counter()

    def emit(self, record: logging.LogRecord) -> None:
        tasks = sum(self._client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        with self._relay.lock:
            now = self._relay.counts + Counter(tasks=tasks)
        if hasattr(record, "seconds"):
            self.stages.setdefault(record.stage, Counter()).update(now - self._before)
        elif hasattr(record, "stage"):
            self._before = now
        elif record.msg.startswith("pass"):
            self.rounds.append((record.args[0], now))


def main() -> None:
    print_machine("dask", "obstore")
    source, server = path_of("turned-1m"), S3Server()
    rows = zarr.open_array(source, mode="r").shape[0]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "5GB"}
    with Relay(server.port) as relay:
        os.environ |= server.environment(relay.port)
        with (
            LocalCluster(n_workers=WORKERS, threads_per_worker=1, **local) as cluster,
            Client(cluster) as client,
        ):
            meter = Meter(relay, client)
            logging.getLogger("eigenfold").addHandler(meter)
            logging.getLogger("eigenfold").setLevel(logging.INFO)
            eigenfold.fit(source, f"s3://{BUCKET}/traffic")

    def report(what: str, counts: Counter, times: int = 1) -> None:
        requests = sum(count for verb, count in counts.items() if verb.isupper())
        moved = (f"{counts[way] / rows / times:.0f}" for way in ("down", "up"))
        print_row(what, *moved, f"{requests / times:.0f}", f"{counts['tasks'] / times:.1f}")

    print_header(("stage", "read, bytes a row", "written, bytes a row", "requests", "tasks"))
    for stage, counts in meter.stages.items():
        report(stage, counts)
    (first, before), (last, after) = meter.rounds[0], meter.rounds[-1]
    report(f"one pass of {last}", after - before, last - first)


if __name__ == "__main__":
    main()
