"""Run services, steps and ensembles across the nodes of any cluster.

import farspan

with farspan.Pool(nodes=2, ranks_per_node=8) as pool:
    sweep = pool.ensemble("sim", ["./sim", "{temp}"], ranks=4, grid={"temp": [1.0, 1.5]})
    for result in sweep.as_completed():
        print(result.name, result.state, result.directory)
"""

from farspan._errors import Error, TaskError, UsageError
from farspan._jobs import Job, JobStatus, attach, submit
from farspan._native import VERSION as __version__
from farspan._pool import Pool
from farspan._tasks import Ensemble, Result, Service, Shard, Step

__all__ = [
    "Ensemble",
    "Error",
    "Job",
    "JobStatus",
    "Pool",
    "Result",
    "Service",
    "Shard",
    "Step",
    "TaskError",
    "UsageError",
    "__version__",
    "attach",
    "submit",
]
