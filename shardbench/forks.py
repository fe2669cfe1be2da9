"""The launcher's handle on the fork server (worker/server.py)."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from shardbench.errors import UserError

POLL_SECONDS = 0.02
# Importing these is most of a short run, and none of them touches the CUDA driver.
_PRELOADED = ("shardbench.worker.rank", "shardbench.worker.survey", "torch._dynamo", "transformers.modeling_utils")


class ServerLost(Exception):
    pass


class ForkServer:
    """Starts importing at once, and serves any number of runs. Close it, or use it as a context manager."""

    def __init__(self, preload: Iterable[str] = ()) -> None:
        if sys.platform != "linux":
            raise UserError("shardbench runs models on Linux only. Stored results can be read anywhere.")
        self._modules = [*_PRELOADED, *preload]
        self._exit_codes: dict[int, int] = {}
        self.devices: list[dict[str, Any]] | None = None
        self._start()

    def _start(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="shardbench-"))
        self._variables: dict[str, str] = {}
        # This package's parent comes first, so that the worker is the same code even in a bare checkout.
        python_path = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
        if Path(python_path[0]).name in ("site-packages", "dist-packages"):
            python_path.reverse()
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "PYTHONUNBUFFERED": "1",
            # DeepSpeed looks for ninja on PATH, which lacks it when the environment is not activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
            # A kill during a compile leaves a lock that must not outlive this run.
            "TORCH_EXTENSIONS_DIR": str(self.scratch / "extensions"),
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
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps({"do": do, **request}).encode() + b"\n")
            self._process.stdin.flush()
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        raise ServerLost(f"The process that starts the ranks ended with code {self._process.wait()}.")

    def prepare(self, modules: Iterable[str], variables: Mapping[str, str]) -> None:
        """Import more. Libraries read some variables once, at import, so other variables need a new server."""
        if self._process.poll() is not None or self._variables not in ({}, variables):
            self.close()
            self._start()
        self._variables = dict(variables)
        self._ask("preload", modules=list(modules), variables=self._variables)

    def spawn(self, task: str, arguments: Mapping[str, Any], log: Path, variables: Mapping[str, str]) -> int:
        return self._ask(
            "spawn", task=task, arguments=arguments, log=str(log), variables=variables, directory=str(Path.cwd())
        )

    def exit_codes(self, pids: Iterable[int]) -> list[int | None]:
        self._exit_codes.update(self._ask("poll"))
        return [self._exit_codes.get(pid) for pid in pids]

    def forget(self, pids: Iterable[int]) -> None:
        for pid in pids:
            self._exit_codes.pop(pid, None)

    def call(self, task: str, **arguments: Any) -> Any:
        """Run a task of worker/survey.py in a child, and return its answer."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        answer, log = folder / "answer.json", folder / "log"
        try:
            pid = self.spawn("survey:main", {"task": task, "answer": str(answer), **arguments}, log, {})
            while (code := self.exit_codes([pid])[0]) is None:
                time.sleep(POLL_SECONDS / 2)
        except ServerLost as error:
            raise UserError(f"{error} Run `shardbench doctor` to check the installation.") from None
        self.forget([pid])
        if code:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"Preparing the run failed with code {code}. {last} Run `shardbench doctor`.")
        reply = json.loads(answer.read_text())
        if "error" in reply:
            raise UserError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=30)
        except (subprocess.TimeoutExpired, ValueError):
            self._process.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
