"""The Ray actor around a trainer. The driver imports this module too, so torch and Transformers are imported late."""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import Any

from settings import Settings

_TIMEOUT = timedelta(minutes=5)


class Actor:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._listener: int | None = None

    def listen(self, host: str) -> int:
        """On rank 0: opens a free port for the process group's store, on that address only."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port: int = listener.getsockname()[1]
        self._listener = listener.detach()
        return port

    def join(self, host: str, port: int, settings: Settings) -> None:
        import torch
        import torch.distributed as dist
        from trainer import Trainer

        torch.set_num_threads(1)
        store = dist.TCPStore(host, port, self._size, self._rank == 0, _TIMEOUT, master_listen_fd=self._listener)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=self._rank, world_size=self._size, timeout=_TIMEOUT)
        self._trainer = Trainer(settings)

    def step(self) -> dict[str, float]:
        return self._trainer.step()

    def summary(self) -> dict[str, Any]:
        return self._trainer.summary()
