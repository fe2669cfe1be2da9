"""The process that imports torch once and forks every rank.

It must never touch the CUDA driver or run a tensor op: a forked child could then use neither CUDA nor OpenMP.
It answers one JSON line per request, and when its input closes, for whatever reason, it kills its children.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1


def _has_started_cuda() -> bool:
    """Ask the driver, because a library can start CUDA without torch knowing. Asking does not start it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    # Until the driver has been initialised, the call fails.
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _become_child(request: dict[str, Any], server_pid: int) -> NoReturn:
    code = 1
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server_pid:
            os._exit(code)
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for descriptor, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(descriptor, target)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        with contextlib.suppress(OSError):
            # When the host runs out of memory, the kernel should kill a rank and spare the launcher.
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.chdir(request["directory"])
        os.environ.update(request["variables"])
        module, function = request["function"].split(":")
        code = getattr(importlib.import_module(f"shardbench.worker.{module}"), function)(**request["arguments"]) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        # No interpreter shutdown: destroying a process group can block on a dead peer.
        os._exit(code)


def _reap(pid: int) -> int:
    """Kill a child and everything that it started. Its process number cannot be reused until we wait for it."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Server:
    def __init__(self, scratch: str) -> None:
        self.folders = [scratch]
        # Replies get a descriptor of their own, so that a library's print cannot corrupt them.
        self.replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self.children: set[int] = set()

    def preload(self, modules: list[str], variables: dict[str, str]) -> bool:
        """Returns whether an import has started CUDA, which makes this server useless."""
        os.environ.update(variables)
        # Imports make few cycles, and frozen objects spare every child from copying their pages.
        gc.disable()
        for module in modules:
            try:
                importlib.import_module(module)
            except Exception:
                # The child that needs the module meets the same error, and reports it for its own case.
                traceback.print_exc()
        gc.freeze()
        gc.enable()
        return _has_started_cuda()

    def remove_on_exit(self, folder: str) -> None:
        self.folders.append(folder)

    def spawn(self, **request: Any) -> int:
        server_pid = os.getpid()
        if (pid := os.fork()) == 0:
            self.replies.close()
            _become_child(request, server_pid)
        self.children.add(pid)
        return pid

    def poll(self) -> list[tuple[int, int]]:
        ended = [pid for pid in self.children if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)]
        self.children.difference_update(ended)
        return [(pid, _reap(pid)) for pid in ended]


def serve() -> None:
    scratch, *modules = sys.argv[1:]
    server = Server(scratch)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        server.preload(modules, {})
        for line in sys.stdin:
            request = json.loads(line)
            print(json.dumps(getattr(server, request.pop("do"))(**request)), file=server.replies)
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in server.children:
            _reap(pid)
        for folder in server.folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
