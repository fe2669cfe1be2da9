"""Runs that torchrun or srun has started, with one shardbench process for each rank, on any number of nodes.

Rank 0's process leads: it runs the comparison as it would alone, but its fork server hands the other ranks' launches
to their processes, which follow. They talk through files under --out, so that folder must be shared.
"""

import contextlib
import hashlib
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.errors import UserError
from shardbench.hardware.host import usable_cores
from shardbench.launcher.fork_server import ForkServer
from shardbench.schema import store
from shardbench.schema.events import RankFiles

BEAT_SECONDS = 0.2
LOST_SECONDS = float(os.environ.get("SHARDBENCH_LOST_SECONDS", "60"))
JOIN_SECONDS = 300
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


class Seat(NamedTuple):
    """This process's place in the job."""

    rank: int
    ranks: int
    local_rank: int
    node: int


def seat() -> Seat | None:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
    found = Seat(*(int(os.environ[name]) for name in names)) if all(name in os.environ for name in names) else None
    return found if found and found.ranks > 1 else None


class Mailbox:
    """Files are rewritten in place, as network file systems are slow to show a renamed one."""

    def __init__(self, out: Path) -> None:
        job = hashlib.sha256(json.dumps([os.environ.get(name) for name in _JOB_VARIABLES]).encode()).hexdigest()[:12]
        self.folder = out.resolve() / f".cluster-{job}"
        self.orders = self.folder / "orders.jsonl"
        self._heard: dict[int, tuple[dict[str, Any], float]] = {}
        self._beats = itertools.count()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create a folder in {out}: {error.strerror}. Choose another with --out.") from None

    def post(self, rank: int, **status: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # the lead has tidied up
            (self.folder / f"status-{rank}.json").write_text(json.dumps({"beat": next(self._beats), **status}))

    def status(self, rank: int) -> tuple[dict[str, Any], float]:
        """The latest status, and for how many seconds it has not changed."""
        known, since = self._heard.setdefault(rank, ({}, time.monotonic()))
        with contextlib.suppress(OSError, ValueError):  # not there yet, or being written
            if (status := json.loads((self.folder / f"status-{rank}.json").read_text())) != known:
                known, since = self._heard[rank] = status, time.monotonic()
        return known, time.monotonic() - since


class Lead(ForkServer):
    def __init__(self, place: Seat, out: Path) -> None:
        super().__init__()
        self._mailbox, self._place = Mailbox(out), place
        self._tickets: dict[int, int] = {}
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, args=(os.getppid(),), daemon=True)
        self._heart.start()
        try:
            seats = self._gather()
        except BaseException:
            self.close()
            raise
        self.meeting_place = self._mailbox.folder
        self.cluster = (place.ranks, sum(seat["node"] == place.node for seat in seats) + 1)
        self._is_one_host = {seat["host"] for seat in seats} == {socket.gethostname()} and self.cluster[
            0
        ] == self.cluster[1]
        self._mailbox.orders.write_text(json.dumps([seat["name"] for seat in seats]) + "\n")

    def _beat(self, parent: int) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            self._mailbox.post(0, result=self.result_folder and str(self.result_folder.resolve()))
            if os.getppid() != parent:  # torchrun was killed, which leaves its workers running
                os.kill(os.getpid(), signal.SIGTERM)
                return

    def _gather(self) -> list[dict[str, Any]]:
        """Wait for a second beat from each follower, since a first one may be left from an earlier job."""
        first: dict[int, dict[str, Any]] = {}
        deadline, others = time.monotonic() + JOIN_SECONDS, range(1, self._place.ranks)
        while True:
            statuses = {rank: status for rank in others if (status := self._mailbox.status(rank)[0])}
            if not (
                missing := [
                    rank
                    for rank in others
                    if rank not in statuses or first.setdefault(rank, statuses[rank]) == statuses[rank]
                ]
            ):
                return list(statuses.values())
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {missing[0]} did not appear in {self._mailbox.folder}. "
                    "Give --out a folder that all nodes share."
                )
            time.sleep(BEAT_SECONDS)

    def _order(self, **order: Any) -> None:
        with self._mailbox.orders.open("a") as file:
            file.write(json.dumps(order) + "\n")

    def prepare(self, modules: Iterable[str], variables: Mapping[str, str]) -> None:
        modules = list(modules)
        self._order(do="prepare", modules=modules, variables=variables)
        super().prepare(modules, variables)

    def spawn(self, task: str, arguments: Mapping[str, Any], log: Path, variables: Mapping[str, str]) -> int:
        if task != "rank:main":
            return super().spawn(task, arguments, log, variables)
        rank, (_, per_node) = int(variables["RANK"]), self.cluster or (0, 1)
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // per_node))
        # Across nodes, the network interfaces are the user's to choose.
        variables = {key: value for key, value in variables.items() if self._is_one_host or not key.endswith("_IFNAME")}
        variables |= {"LOCAL_WORLD_SIZE": str(per_node), "OMP_NUM_THREADS": threads}
        if rank == 0:
            return super().spawn(task, arguments, log, variables)
        ticket = -len(self._tickets) - 1  # never a process number
        self._tickets[ticket] = rank
        self._order(do="spawn", rank=rank, ticket=ticket, arguments=arguments, log=str(log), variables=variables)
        return ticket

    def exit_codes(self, pids: Iterable[int]) -> list[int | None]:
        pids = list(pids)
        return [
            code if pid > 0 else self._remote_exit_code(pid)
            for pid, code in zip(pids, super().exit_codes(pids), strict=True)
        ]

    def _remote_exit_code(self, ticket: int) -> int | None:
        status, silence = self._mailbox.status(self._tickets[ticket])
        if status.get("leaving") or silence > LOST_SECONDS:
            self.lost_ranks.add(self._tickets[ticket])
            return -signal.SIGKILL
        return status.get("exits", {}).get(str(ticket))

    def signal(self, pids: Sequence[int], number: int) -> None:
        self._order(do="signal", tickets=[pid for pid in pids if pid < 0], number=number)
        super().signal([pid for pid in pids if pid > 0], number)

    def close(self) -> None:
        super().close()
        if self._closing.is_set():
            return
        self._order(do="leave")
        deadline, others = time.monotonic() + 10, set(range(1, self._place.ranks)) - self.lost_ranks
        while not all(self._mailbox.status(rank)[0].get("leaving") for rank in others) and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS)
        self._closing.set()
        self._heart.join()
        shutil.rmtree(self._mailbox.folder, ignore_errors=True)


class Follower:
    def __init__(self, place: Seat, out: Path, server: ForkServer) -> None:
        self._place, self._mailbox, self._server = place, Mailbox(out), server
        self._status: dict[str, Any] = {
            "name": secrets.token_hex(8),
            "node": place.node,
            "host": socket.gethostname(),
            "exits": {},
        }
        self._children: dict[int, tuple[int, Path, Path]] = {}
        self._obeyed = 1
        self._leaving = threading.Event()

    def _beat(self) -> None:
        """In a thread, as importing a backend can keep the main one for a long time."""
        while not self._leaving.wait(BEAT_SECONDS):
            self._mailbox.post(self._place.rank, **self._status)

    def _new_orders(self) -> list[dict[str, Any]]:
        lines = self._mailbox.orders.read_text().split("\n")[:-1] if self._mailbox.orders.exists() else []
        if not lines or self._status["name"] not in lines[0]:
            return []  # left from an earlier job
        orders, self._obeyed = lines[self._obeyed :], len(lines)
        return list(map(json.loads, orders))

    def _obey(self, order: dict[str, Any]) -> None:
        if order["do"] == "prepare":
            self._server.prepare(order["modules"], order["variables"])
        elif order["do"] == "signal":
            self._server.signal(
                [self._children[ticket][0] for ticket in order["tickets"] if ticket in self._children], order["number"]
            )
        elif order["rank"] == self._place.rank:
            # The rank's position is mapped memory, which other nodes would not see change. It is relayed from here.
            own = self._server.scratch / f"position{order['ticket']}"
            variables = order["variables"] | {
                "LOCAL_RANK": str(self._place.local_rank),
                "GROUP_RANK": str(self._place.node),
            }
            pid = self._server.spawn(
                "rank:main", order["arguments"] | {"position": str(own)}, Path(order["log"]), variables
            )
            self._children[order["ticket"]] = (
                pid,
                own,
                RankFiles(Path(order["arguments"]["folder"]), self._place.rank).position,
            )

    def _relay(self) -> None:
        for ticket, (pid, own, shared) in list(self._children.items()):
            [code] = self._server.exit_codes([pid])
            if own.exists():
                with os.fdopen(os.open(shared, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.write(own.read_bytes())
            if code is not None:
                self._server.end([pid])
                self._status["exits"] = {str(ticket): code}
                del self._children[ticket]

    def _record_lost_lead(self, status: dict[str, Any]) -> None:
        if status.get("result") and self._place.local_rank == 0:
            run = store.load(Path(status["result"]))
            for case in run.cases:
                if case.status == "interrupted":
                    case.status, case.reason = "killed", "The node of rank 0 stopped answering."
            store.save(run, Path(status["result"]))
        raise UserError("Rank 0 stopped answering. See its node's log, and check that all nodes share --out.")

    def follow(self) -> None:
        heart, parent = threading.Thread(target=self._beat, daemon=True), os.getppid()
        heart.start()
        try:
            while os.getppid() == parent:
                for order in self._new_orders():
                    if order["do"] == "leave":
                        return
                    self._obey(order)
                self._relay()
                status, silence = self._mailbox.status(0)
                if silence > (LOST_SECONDS if self._obeyed > 1 else JOIN_SECONDS):
                    self._record_lost_lead(status)
                time.sleep(BEAT_SECONDS)
        finally:
            self._leaving.set()
            heart.join()
            self._mailbox.post(self._place.rank, **self._status, leaving=True)
