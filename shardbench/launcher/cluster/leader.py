"""The launcher of rank 0's process. It forks rank 0 itself, and orders the followers to fork the others."""

import itertools
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.errors import UserError
from shardbench.launcher.cluster.mailbox import HEARTBEAT_SECONDS, JOIN_SECONDS, LOST_SECONDS, Mailbox
from shardbench.launcher.cluster.membership import Member
from shardbench.launcher.fork_server import POLL_SECONDS, ForkServer
from shardbench.launcher.local import RANK_FUNCTION, LocalRanks, rank_arguments, rank_variables
from shardbench.launcher.protocol import ClusterSize
from shardbench.schema.events import RankFiles
from shardbench.schema.job import Job

_END_SECONDS = 60
_LEAVE_SECONDS = 10


class ClusterRanks(NamedTuple):
    launcher: "ClusterLauncher"
    launch_id: int
    first: LocalRanks
    others: range

    def exit_codes(self) -> list[int | None]:
        return [*self.first.exit_codes(), *self._other_exit_codes()]

    def _other_exit_codes(self) -> list[int | None]:
        return [self.launcher.exit_code_of(rank, self.launch_id) for rank in self.others]

    def stopped_ranks(self) -> list[int]:
        return self.first.stopped_ranks()

    def signal(self, number: int) -> None:
        self.launcher.mailbox.post_order(do="signal", launch_id=self.launch_id, number=number)
        self.first.signal(number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.first.end()
        deadline = time.monotonic() + _END_SECONDS
        while None in self._other_exit_codes() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


class ClusterLauncher:
    cluster_size: ClusterSize | None

    def __init__(self, member: Member, out: Path) -> None:
        self.mailbox = Mailbox(out)
        self.server = ForkServer()
        self.lost_ranks: set[int] = set()
        self._followers = range(1, member.world_size)
        self._launch_ids = itertools.count()
        self._result_folder: str | None = None
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, args=(os.getppid(),), daemon=True)
        self._heartbeat.start()
        try:
            statuses = self._wait_for_followers()
        except BaseException:
            self.close()
            raise
        self._ranks_per_node = 1 + sum(status["node"] == member.node for status in statuses)
        self.cluster_size = ClusterSize(member.world_size, self._ranks_per_node)
        hosts = {status["host"] for status in statuses}
        self._is_one_node = hosts == {socket.gethostname()} and self._ranks_per_node == member.world_size
        self.mailbox.address_orders([status["name"] for status in statuses])

    def _send_heartbeats(self, parent: int) -> None:
        while not self._closing.wait(HEARTBEAT_SECONDS):
            self.mailbox.post_status(0, result=self._result_folder)
            # If torchrun is killed, its workers keep running, so we have to notice by ourselves.
            if os.getppid() != parent:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    def _wait_for_followers(self) -> list[dict[str, Any]]:
        """A follower counts once its status changes, because a first status may be left from an earlier job."""
        first_seen: dict[int, dict[str, Any]] = {}
        deadline = time.monotonic() + JOIN_SECONDS
        while True:
            missing = []
            for rank in self._followers:
                status = self.mailbox.status(rank)
                if not status or first_seen.setdefault(rank, status) == status:
                    missing.append(rank)
            if not missing:
                return [self.mailbox.status(rank) for rank in self._followers]
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {missing[0]} did not appear in {self.mailbox.folder}. "
                    "Give --out a folder that all nodes share."
                )
            time.sleep(HEARTBEAT_SECONDS)

    def prepare(self, modules: Sequence[str], variables: Mapping[str, str]) -> None:
        self.mailbox.post_order(do="prepare", modules=modules, variables=variables)
        self.server.prepare(modules, variables)

    def _variables(self, job: Job, rank: int) -> dict[str, str]:
        variables = rank_variables(job, rank, self._ranks_per_node) | {"LOCAL_WORLD_SIZE": str(self._ranks_per_node)}
        if self._is_one_node:
            return variables
        # Across nodes, the network interfaces are the user's to choose.
        return {name: value for name, value in variables.items() if not name.endswith("_IFNAME")}

    def start(self, job: Job, files: Sequence[RankFiles]) -> ClusterRanks:
        launch_id = next(self._launch_ids)
        arguments = rank_arguments(job, files, self.mailbox.folder)
        first, *others = files
        pid = self.server.spawn(RANK_FUNCTION, arguments, first.log.resolve(), self._variables(job, first.rank))
        for rank_files in others:
            variables = self._variables(job, rank_files.rank)
            self.mailbox.post_order(
                do="spawn", launch_id=launch_id, rank=rank_files.rank, arguments=arguments, variables=variables
            )
        return ClusterRanks(self, launch_id, LocalRanks(self.server, [pid]), range(1, len(files)))

    def exit_code_of(self, rank: int, launch_id: int) -> int | None:
        status = self.mailbox.status(rank)
        if status.get("leaving") or self.mailbox.silent_seconds(rank) > LOST_SECONDS:
            self.lost_ranks.add(rank)
            return -signal.SIGKILL
        return status.get("exit_codes", {}).get(str(launch_id))

    def announce_result(self, folder: Path) -> None:
        self._result_folder = str(folder.resolve())

    def close(self) -> None:
        self.server.close()
        if self._closing.is_set():
            return
        self.mailbox.post_order(do="leave")
        deadline = time.monotonic() + _LEAVE_SECONDS
        for rank in set(self._followers) - self.lost_ranks:
            while not self.mailbox.status(rank).get("leaving") and time.monotonic() < deadline:
                time.sleep(HEARTBEAT_SECONDS)
        self._closing.set()
        self._heartbeat.join()
        shutil.rmtree(self.mailbox.folder, ignore_errors=True)
