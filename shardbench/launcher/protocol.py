"""What the runner needs of a launcher. local.py starts ranks on this machine, and cluster/ on many."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from shardbench.launcher.fork_server import ForkServer
from shardbench.schema.events import RankFiles
from shardbench.schema.job import Job


class ClusterSize(NamedTuple):
    world_size: int
    ranks_per_node: int


class RankGroup(Protocol):
    """The processes of one launch. Lists are in rank order."""

    def exit_codes(self) -> list[int | None]: ...

    def stopped_ranks(self) -> list[int]:
        """The ranks that are known to have been suspended by a signal."""

    def signal(self, number: int) -> None: ...

    def end(self) -> None:
        """Kill the ranks that still run, and wait until their memory is free."""


class Launcher(Protocol):
    # This machine's fork server, which also answers questions about the GPUs and the models.
    server: ForkServer
    # None unless torchrun or srun has started the run.
    cluster_size: ClusterSize | None
    # The ranks whose node has stopped answering.
    lost_ranks: set[int]

    def prepare(self, modules: Sequence[str], variables: Mapping[str, str]) -> None:
        """Import these modules under these environment variables, wherever ranks will be forked."""

    def start(self, job: Job, files: Sequence[RankFiles]) -> RankGroup: ...

    def announce_result(self, folder: Path) -> None:
        """Say where the result is, so that another node can record the loss of this one."""

    def close(self) -> None: ...
