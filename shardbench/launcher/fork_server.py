"""The launcher's handle on the fork server (worker/server.py)."""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shardbench.errors import UserError

POLL_SECONDS = 0.02
# Importing these is most of a short run, and none of them touches the CUDA driver.
_PRELOADED = ("shardbench.worker.rank", "shardbench.worker.queries", "torch._dynamo", "transformers.modeling_utils")


class ServerLost(Exception):
    pass


def loopback_variables(rank: int, ranks: int) -> dict[str, str]:
    """torchrun's variables, for one node whose sockets stay on loopback."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        # The ranks meet through a file; DeepSpeed only wants to see these.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


class ForkServer:
    """Starts importing at once, and serves any number of runs. Close it, or use it as a context manager."""

    def __init__(self, preload: Iterable[str] = ()) -> None:
        if sys.platform != "linux":
            raise UserError("shardbench runs models on Linux only. Stored results can be read anywhere.")
        self._modules = [*_PRELOADED, *preload]
        self._exit_codes: dict[int, int] = {}
        self.devices: list[dict[str, Any]] | None = None
        # Used when torchrun or srun has started the run (cluster.py): its ranks in all and per node, a folder that
        # all of them see, where the result is, and the ranks whose node has gone.
        self.cluster: tuple[int, int] | None = None
        self.meeting_place: Path | None = None
        self.result_folder: Path | None = None
        self.lost_ranks: set[int] = set()
        self._start()

    def _start(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="shardbench-"))
        self._variables: dict[str, str] = {}
        # This package's parent comes first, so that the worker is the same code even in a bare checkout.
        python_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        if Path(python_path[0]).name in ("site-packages", "dist-packages"):
            python_path.reverse()
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "PYTHONUNBUFFERED": "1",
            # DeepSpeed looks for ninja on PATH, which lacks it when the environment is not activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
            # A kill during a compile leaves a lock that must not outlive this run.
            "TORCH_EXTENSIONS_DIR": str(self.scratch / "extensions"),
            # With flash-attn installed, importing transformers asks whether CUDA is available. NVML answers safely.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        with (self.scratch / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardbench.worker", str(self.scratch), *self._modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | variables,
                # Ctrl-C goes to the launcher alone, which decides what to keep.
                start_new_session=True,
            )

    def _ask(self, do: str, **request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps({"do": do, **request}).encode() + b"\n")
                self._process.stdin.flush()
            reply = self._process.stdout.readline()
        except KeyboardInterrupt:
            self._stop()  # its reply would be taken for the next one
            raise
        if reply:
            return json.loads(reply)
        raise ServerLost(f"The process that starts the ranks ended with code {self._process.wait()}.")

    def _revive(self) -> None:
        if self._process.poll() is not None:
            self._stop()
            self._start()

    def prepare(self, modules: Iterable[str], variables: Mapping[str, str]) -> None:
        """Import more. Libraries read some variables once, at import, so other variables need a new server."""
        if self._variables not in ({}, variables):
            self._stop()
        self._revive()
        self._variables = dict(variables)
        self._ask("preload", modules=list(modules), variables=self._variables)

    def remove_on_exit(self, folder: Path) -> None:
        """The server outlives a launcher that is killed, so it is the one to clean up."""
        self._ask("remove_on_exit", folder=str(folder))

    def spawn(self, task: str, arguments: Mapping[str, Any], log: Path, variables: Mapping[str, str]) -> int:
        return self._ask(
            "spawn", task=task, arguments=arguments, log=str(log), variables=variables, directory=str(Path.cwd())
        )

    def exit_codes(self, pids: Iterable[int]) -> list[int | None]:
        self._exit_codes.update(self._ask("poll"))
        return [self._exit_codes.get(pid) for pid in pids]

    def signal(self, pids: Sequence[int], number: int) -> None:
        for pid, code in zip(pids, self.exit_codes(pids), strict=True):
            if code is None:  # not reaped, so the number is still this child's
                os.kill(pid, number)

    def end(self, pids: Sequence[int]) -> None:
        """A child has nothing to save, and once it is reaped its GPU memory is free for the next."""
        self.signal(pids, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while None in self.exit_codes(pids) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        for lock in self.scratch.glob("extensions/*/lock"):
            lock.unlink()
        for pid in pids:
            self._exit_codes.pop(pid, None)

    def call(self, task: str, ranks: int = 1, timeout: float = math.inf, **arguments: Any) -> Any:
        """Run a task of worker/queries.py in children, and return the first one's answer."""
        self._revive()
        folder, deadline = Path(tempfile.mkdtemp(dir=self.scratch)), time.monotonic() + timeout
        log, arguments = folder / "log", {"task": task, "folder": str(folder), **arguments}
        try:
            pids = [
                self.spawn("queries:main", arguments, log, loopback_variables(rank, ranks)) for rank in range(ranks)
            ]
            while None in (codes := self.exit_codes(pids)) and not any(codes) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 2)
            self.end(pids)
        except ServerLost as error:
            raise UserError(f"{error} Run `shardbench doctor` to check the installation.") from None
        if set(codes) != {0}:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = f"ended with code {next(filter(None, codes))}" if any(codes) else f"took over {timeout:.0f} s"
            raise UserError(f"A check before the run {cause}. {last} Check the installation with `shardbench doctor`.")
        reply = json.loads((folder / "answer-0.json").read_text())
        if "error" in reply:
            raise UserError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._stop()

    def _stop(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=30)
        except (subprocess.TimeoutExpired, ValueError):
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
