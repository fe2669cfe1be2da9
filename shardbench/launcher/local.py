"""Start the ranks of a launch on this machine."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from shardbench.hardware.host import usable_cores
from shardbench.launcher.fork_server import ForkServer, loopback_variables
from shardbench.launcher.protocol import ClusterSize, Launcher
from shardbench.schema.events import RankFiles
from shardbench.schema.job import Job

RANK_FUNCTION = "rank:main"


def rank_arguments(job: Job, files: Sequence[RankFiles], rendezvous_folder: Path) -> dict[str, Any]:
    rendezvous = rendezvous_folder / f"rendezvous-{secrets.token_hex(8)}"
    return {"job": job.model_dump(), "folder": str(files[0].folder.resolve()), "rendezvous": str(rendezvous)}


def rank_variables(job: Job, rank: int, ranks_on_node: int) -> dict[str, str]:
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // ranks_on_node))
    return loopback_variables(rank, job.ranks) | {"OMP_NUM_THREADS": threads}


class LocalRanks(NamedTuple):
    server: ForkServer
    pids: list[int]

    def exit_codes(self) -> list[int | None]:
        return self.server.exit_codes(self.pids)

    def stopped_ranks(self) -> list[int]:
        stopped = []
        for rank, pid in enumerate(self.pids):
            with contextlib.suppress(psutil.Error):
                if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                    stopped.append(rank)
        return stopped

    def signal(self, number: int) -> None:
        self.server.signal(self.pids, number)

    def end(self) -> None:
        self.server.end(self.pids)


class LocalLauncher:
    cluster_size: ClusterSize | None = None

    def __init__(self, server: ForkServer) -> None:
        self.server = server
        self.lost_ranks: set[int] = set()

    def prepare(self, modules: Sequence[str], variables: Mapping[str, str]) -> None:
        self.server.prepare(modules, variables)

    def start(self, job: Job, files: Sequence[RankFiles]) -> LocalRanks:
        arguments = rank_arguments(job, files, self.server.scratch)
        pids = []
        for rank_files in files:
            # A rank that stands for many gets the share of the cores that it would have on a node of eight.
            variables = rank_variables(job, rank_files.rank, min(job.ranks, 8))
            pids.append(self.server.spawn(RANK_FUNCTION, arguments, rank_files.log.resolve(), variables))
        return LocalRanks(self.server, pids)

    def announce_result(self, folder: Path) -> None:
        """No other machine needs to know."""

    def close(self) -> None:
        self.server.close()


@contextlib.contextmanager
def launcher_for(server: ForkServer | Launcher | None) -> Iterator[Launcher]:
    """A server that the caller gives stays open afterwards."""
    if server is None:
        with ForkServer() as own_server:
            yield LocalLauncher(own_server)
    elif isinstance(server, ForkServer):
        yield LocalLauncher(server)
    else:
        yield server
