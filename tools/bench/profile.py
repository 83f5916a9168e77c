"""Reads the time of each node from the output of ORT's own profiler."""

import json

from ortgrad.tools.bench.job import Job
from ortgrad.tools.bench.results import NodeTime

PROFILE = "profile"
_SUFFIX = "_kernel_time"


def node_times(job: Job) -> tuple[NodeTime, ...]:
    """Returns each node's best time, slowest node first.

    On a GPU this is the time that it takes to queue the node's kernels.
    """
    best: dict[tuple[str, str], float] = {}
    for path in job.folder.glob(f"{PROFILE}*.json"):
        for event in json.loads(path.read_text(errors="replace")):
            if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
                key = event["name"].removesuffix(_SUFFIX), event["args"]["op_name"]
                best[key] = min(best.get(key, event["dur"]), event["dur"])
    times = (NodeTime(*key, microseconds / 1e6) for key, microseconds in best.items())
    return tuple(sorted(times, key=lambda node: -node.seconds))
