"""Re-fit a store on SLURM workers. The store, its input and this environment must be on every node."""

import argparse
import logging
import sys
import tempfile
import warnings

from dask_jobqueue import SLURMCluster
from distributed import Client

import eigenfold

NO_DASHBOARD = "127.0.0.1:0"  # Dask always opens an HTTP port, which has no authentication

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--interface", required=True, help="of the network between the nodes, such as ib0")
parser.add_argument("--queue")
parser.add_argument("--jobs", type=int, default=4)
parser.add_argument("--cores", type=int, default=16, help="per job")
parser.add_argument("--memory", default="64GB", help="per job")
parser.add_argument("--walltime", default="04:00:00", help="per job")
options = parser.parse_args()

logging.basicConfig(format="%(asctime)s %(message)s")
logging.getLogger("eigenfold").setLevel(logging.INFO)
warnings.simplefilter("error", eigenfold.HeldBackWarning)

with (
    tempfile.TemporaryDirectory(dir=".") as keys,  # private, and seen by the workers
    SLURMCluster(
        n_workers=options.jobs,
        queue=options.queue,
        cores=options.cores,
        processes=1,  # the kernels release the GIL
        memory=options.memory,
        walltime=options.walltime,
        interface=options.interface,
        security=True,  # mutual TLS with throwaway keys: other users share this network
        shared_temp_directory=keys,
        nanny=False,
        scheduler_options={"dashboard": False, "dashboard_address": NO_DASHBOARD},
        worker_extra_args=["--no-dashboard", "--dashboard-address", NO_DASHBOARD],
    ) as cluster,
    Client(cluster) as client,
):
    client.wait_for_workers(options.jobs)  # the fit plans for the workers that it finds
    try:
        print(eigenfold.refit(options.store))
    except eigenfold.HeldBackWarning as reason:
        print(f"held back: {reason}", file=sys.stderr)
        sys.exit(3)
    except eigenfold.EigenfoldError as error:
        sys.exit(f"error: {error}")
