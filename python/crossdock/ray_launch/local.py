"""A Ray cluster of several nodes on this machine's loopback, for examples and tests. It contacts no other host."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from crossdock.ray_launch.result import UNAVAILABLE, LaunchError

_LOOPBACK = "127.0.0.1"


@contextmanager
def local_cluster(cpus: Sequence[int]) -> Iterator[Any]:
    """Yields a `ray.cluster_utils.Cluster` whose nodes, head first, have that many CPUs and are nodes to Crossdock too.

    While it lasts, this process's environment lets it and its children join the cluster.
    """
    with ExitStack() as stack:
        variables = {
            # Keeps Ray on loopback, also on Linux. Otherwise it finds its address by the route to a public name server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            # These two keep the cluster out of the files of any other Ray on this machine.
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "CROSSDOCK_IFACE": "lo",
        }
        stack.enter_context(mock.patch.dict(os.environ, variables))

        import ray
        from ray.cluster_utils import Cluster

        # The same, in case Ray had been imported already.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # With the dashboard and usage statistics off, Ray still starts the dashboard's process, which asks the metadata
        # services of three clouds where it is and reports that statistics are off. No option prevents that.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))

        cluster = Cluster()
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        for index, number in enumerate(cpus):
            _add_node(cluster, index, number)
        yield cluster


def _add_node(cluster: Any, index: int, cpus: int) -> None:
    try:
        cluster.add_node(
            num_cpus=cpus,
            resources={"TPU": 0},  # Detecting TPUs also asks a metadata service.
            node_ip_address=_LOOPBACK,
            node_name=f"node-{index}",
            env_vars={"CROSSDOCK_NODE": str(index)},
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )
    except Exception as error:
        remedy = "Ray allows it 30 s, so try again if this machine is very busy"
        raise LaunchError(UNAVAILABLE, f"node {index} of the local Ray did not start; {remedy}: {error}") from error
