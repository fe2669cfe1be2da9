"""The files through which the leader and its followers talk: one list of orders, and a status for each rank."""

import contextlib
import hashlib
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

from shardbench.errors import UserError

HEARTBEAT_SECONDS = 0.2
LOST_SECONDS = float(os.environ.get("SHARDBENCH_LOST_SECONDS", "60"))
JOIN_SECONDS = 300
# Together these tell one cluster job from another that shares the folder.
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


class Mailbox:
    """Files are rewritten in place, because network file systems are slow to show a renamed one."""

    def __init__(self, out: Path) -> None:
        job = hashlib.sha256(json.dumps([os.environ.get(name) for name in _JOB_VARIABLES]).encode()).hexdigest()[:12]
        self.folder = out.resolve() / f".cluster-{job}"
        self._orders = self.folder / "orders.jsonl"
        # Each rank's latest status, and when it was first seen.
        self._latest: dict[int, tuple[dict[str, Any], float]] = {}
        self._heartbeats = itertools.count()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create a folder in {out}: {error.strerror}. Choose another with --out.") from None

    def post_status(self, rank: int, **status: Any) -> None:
        # The folder is gone once the leader has finished.
        with contextlib.suppress(FileNotFoundError):
            (self.folder / f"status-{rank}.json").write_text(json.dumps({"count": next(self._heartbeats), **status}))

    def status(self, rank: int) -> dict[str, Any]:
        known, _ = self._latest.setdefault(rank, ({}, time.monotonic()))
        # The file may not be there yet, or may be half written.
        with contextlib.suppress(OSError, ValueError):
            if (status := json.loads((self.folder / f"status-{rank}.json").read_text())) != known:
                self._latest[rank] = (status, time.monotonic())
        return self._latest[rank][0]

    def silent_seconds(self, rank: int) -> float:
        self.status(rank)
        return time.monotonic() - self._latest[rank][1]

    def address_orders(self, follower_names: list[str]) -> None:
        """Start the list of orders with whom they are for, so that no follower obeys those of an earlier job."""
        self._orders.write_text(json.dumps(follower_names) + "\n")

    def post_order(self, **order: Any) -> None:
        with self._orders.open("a") as file:
            file.write(json.dumps(order) + "\n")

    def orders_for(self, follower_name: str, start: int) -> list[dict[str, Any]]:
        lines = self._orders.read_text().split("\n")[:-1] if self._orders.exists() else []
        if not lines or follower_name not in lines[0]:
            return []
        return [json.loads(line) for line in lines[1 + start :]]
