"""The process of every rank but 0. It forks a fresh rank for each launch that the leader orders."""

import contextlib
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from shardbench.errors import UserError
from shardbench.launcher.cluster.mailbox import HEARTBEAT_SECONDS, JOIN_SECONDS, LOST_SECONDS, Mailbox
from shardbench.launcher.cluster.membership import Member
from shardbench.launcher.fork_server import ForkServer
from shardbench.launcher.local import RANK_FUNCTION
from shardbench.schema import store
from shardbench.schema.events import RankFiles


class Child(NamedTuple):
    pid: int
    # A rank's position is mapped memory, whose changes other nodes would not see. So it is copied between these files.
    local_position: Path
    shared_position: Path


class Follower:
    def __init__(self, member: Member, out: Path, server: ForkServer) -> None:
        self._member = member
        self._mailbox = Mailbox(out)
        self._server = server
        self._name = secrets.token_hex(8)
        self._status: dict[str, Any] = {"name": self._name, "node": member.node, "host": socket.gethostname()}
        # The running children, by the number of their launch.
        self._children: dict[int, Child] = {}
        self._orders_read = 0
        self._leaving = threading.Event()

    def _send_heartbeats(self) -> None:
        """This runs in a thread, because importing a backend can block the main one for a long time."""
        while not self._leaving.wait(HEARTBEAT_SECONDS):
            self._mailbox.post_status(self._member.rank, **self._status)

    def _spawn(self, order: dict[str, Any]) -> None:
        files = RankFiles(Path(order["arguments"]["folder"]), self._member.rank)
        local_position = self._server.scratch / f"position-{order['launch_id']}"
        arguments = order["arguments"] | {"position": str(local_position)}
        variables = order["variables"] | {
            "LOCAL_RANK": str(self._member.local_rank),
            "GROUP_RANK": str(self._member.node),
        }
        pid = self._server.spawn(RANK_FUNCTION, arguments, files.log, variables)
        self._children[order["launch_id"]] = Child(pid, local_position, files.position)

    def _obey(self, order: dict[str, Any]) -> None:
        if order["do"] == "prepare":
            self._server.prepare(order["modules"], order["variables"])
        elif order["do"] == "signal" and order["launch_id"] in self._children:
            self._server.signal([self._children[order["launch_id"]].pid], order["number"])
        elif order["do"] == "spawn" and order["rank"] == self._member.rank:
            self._spawn(order)

    def _report_on_children(self) -> None:
        for launch_id, child in list(self._children.items()):
            [code] = self._server.exit_codes([child.pid])
            if child.local_position.exists():
                # The file is not truncated first, so that the leader never reads it empty.
                with os.fdopen(os.open(child.shared_position, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.write(child.local_position.read_bytes())
            if code is not None:
                self._server.end([child.pid])
                self._status = self._status | {"exit_codes": {str(launch_id): code}}
                del self._children[launch_id]

    def _record_lost_leader(self) -> NoReturn:
        folder = self._mailbox.status(0).get("result")
        if folder and self._member.local_rank == 0:
            # If the lock is held, the leader is alive after all, or another node is recording the same.
            with contextlib.suppress(UserError), store.locked(Path(folder)):
                run = store.load(Path(folder))
                for case in run.cases:
                    if case.status == "interrupted":
                        case.status = "killed"
                        case.reason = "The node of rank 0 stopped answering."
                store.save(run, Path(folder))
        raise UserError("Rank 0 stopped answering. See its node's log, and check that all nodes share --out.")

    def follow(self) -> None:
        parent = os.getppid()
        heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        heartbeat.start()
        try:
            while os.getppid() == parent:
                for order in self._mailbox.orders_for(self._name, self._orders_read):
                    self._orders_read += 1
                    if order["do"] == "leave":
                        return
                    self._obey(order)
                self._report_on_children()
                if self._mailbox.silent_seconds(0) > (LOST_SECONDS if self._orders_read else JOIN_SECONDS):
                    self._record_lost_leader()
                time.sleep(HEARTBEAT_SECONDS)
        finally:
            self._leaving.set()
            heartbeat.join()
            self._mailbox.post_status(self._member.rank, **self._status, leaving=True)
