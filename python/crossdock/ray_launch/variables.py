"""The variables that tell a rank its place in the job."""

from __future__ import annotations

import secrets
from collections.abc import Mapping

#: A worker's own values of these are dropped, since they would describe another job.
OWN_VARIABLES = frozenset(
    {
        *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
        *("NNODES", "NUM_NODES", "GPUS_PER_NODE", "MASTER_ADDR", "MASTER_PORT"),
        *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "CROSSDOCK_RENDEZVOUS", "CROSSDOCK_TOKEN"),
    }
)


def of_ranks(
    nodes: int, per_node: int, host: str, ports: tuple[int, int], shared: Mapping[str, str]
) -> list[dict[int, dict[str, str]]]:
    """For each node, the variables of each of its ranks. `host` is rank 0's, and `ports` are free there."""
    job = {
        "WORLD_SIZE": nodes * per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "GPUS_PER_NODE": per_node,
        "GROUP_WORLD_SIZE": nodes,
        "NNODES": nodes,
        "MASTER_ADDR": host,
        "MASTER_PORT": ports[0],
        "CROSSDOCK_RENDEZVOUS": f"[{host}]:{ports[1]}" if ":" in host else f"{host}:{ports[1]}",
        "CROSSDOCK_TOKEN": secrets.token_hex(16),
    }

    def of_rank(rank: int) -> dict[str, str]:
        node, local = divmod(rank, per_node)
        own = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "NODE_RANK": node}
        return {name: str(value) for name, value in {**shared, **job, **own}.items()}

    return [{rank: of_rank(rank) for rank in range(node * per_node, (node + 1) * per_node)} for node in range(nodes)]
