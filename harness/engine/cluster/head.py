"""The Ray node that `--ray local` starts: on loopback, and without the processes that only serve people.

It is a fork server's child, so that nothing of it outlives the run, however that ends.
"""

import os
from typing import Any

from harness.core.wire import Channel

LOOPBACK = "127.0.0.1"
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill a judge for its candidate's appetite
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",  # that is a process a core
}
_OBJECT_STORE_BYTES = 512 * 2**20


def serve(fd: int) -> None:
    """Takes Ray's parameters, answers with the cluster's address, and stays."""
    os.environ.update(ENVIRONMENT)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):  # type: ignore[misc]
        def start_api_server(self, *_: Any, **__: Any) -> None:
            """Even with the dashboard and usage statistics off, it asks cloud metadata services."""

    channel = Channel(fd)
    request = channel.receive()
    given = request["parameters"]
    os.environ["TMPDIR"] = request[
        "temp_folder"
    ]  # the fork server has moved it, and the GPUs' locks are there
    parameters = RayParams(
        node_ip_address=LOOPBACK,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        **given,
    )
    node = BareNode(parameters, head="gcs_address" not in given, shutdown_at_exit=False)
    channel.send({"address": node.address})
    channel.receive()
