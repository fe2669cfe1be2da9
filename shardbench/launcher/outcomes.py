"""Turn the ranks' events and exit codes into a Launch, and blame a failure by its evidence."""

import contextlib
import re
import signal
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.redact import redact
from shardbench.schema.events import RankFiles
from shardbench.schema.record import Failure, Launch, Rank, Status

_LOG_TAIL_BYTES = 3000
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|remote process exited|Broken pipe|Connection refused")
# Signals that a program brings on itself; any other came from outside.
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class Ending(NamedTuple):
    """What the launcher saw. An exit code is None for a rank that the launcher itself ended."""

    exit_codes: Sequence[int | None]
    oom_killed: bool = False
    silent_seconds: float | None = None
    stopped: Sequence[int] = ()
    interrupted: bool = False
    lost: Collection[int] = ()


def oom_kill_count() -> int:
    """How many processes the kernel has killed for memory: in this cgroup, or failing that, anywhere."""
    with contextlib.suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        for file in (Path(f"/sys/fs/cgroup{group}/memory.events"), Path("/proc/vmstat")):
            if file.exists() and (match := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE)):
                return int(match[1])
    return 0


def is_done(files: RankFiles) -> bool:
    return any(event["event"] == "done" for event in files.read_events())


def _rank(number: int, events: Sequence[dict[str, Any]]) -> Rank:
    fields: dict[str, Any] = {"rank": number, "steps": []}
    for event in events:
        if event["event"] == "facts":
            fields |= event["facts"]
        elif event["event"] == "step":
            fields["steps"].append(event["step"])
    return Rank.model_validate(redact(fields))


def _log_tail(files: RankFiles) -> str:
    if not files.log.exists():
        return ""
    with files.log.open("rb") as log:
        # Read more than is kept, so that the cut cannot split a secret and hide it from redaction.
        log.seek(max(0, files.log.stat().st_size - 2 * _LOG_TAIL_BYTES))
        return redact(log.read().decode(errors="replace"))[-_LOG_TAIL_BYTES:]


def _waits_for_peers(files: RankFiles) -> bool:
    top_frames = re.findall(r"most recent call first\):\n(.*)", _log_tail(files))
    return any("distributed" in frame or "collective" in frame for frame in top_frames)


def _blame(
    files: Sequence[RankFiles], events: Sequence[list[dict[str, Any]]], ending: Ending
) -> tuple[Status, int, str]:
    """In order of strength: a recorded cause, a signal that we did not send, an exception, then silence."""
    if ending.interrupted:
        return "interrupted", 0, "The run was interrupted"
    if lost := [rank for rank in ending.lost if rank < len(files)]:
        return "killed", min(lost), "Its node stopped answering"
    errors = sorted(
        (event["time"], rank, event)
        for rank, found in enumerate(events)
        for event in found
        if event["event"] == "error"
    )
    for _, rank, error in errors:
        if error["status"] != "crashed":
            return error["status"], rank, error["message"]
    for rank, code in enumerate(ending.exit_codes):
        if code is not None and code < 0:
            if code == -signal.SIGKILL and ending.oom_killed:
                return "oom_host", rank, "The kernel killed the process for lack of host memory"
            name = signal.Signals(-code).name if -code < signal.SIGRTMIN else f"signal {-code}"
            return ("crashed", rank, f"Died of {name}") if -code in _FAULTS else ("killed", rank, f"Killed by {name}")
    for _, rank, error in errors:
        if not _LOST_PEER.search(error["message"]):
            return "crashed", rank, error["message"]
    for rank, code in enumerate(ending.exit_codes):
        if code is not None and not any(event["event"] in ("done", "error") for event in events[rank]):
            return "crashed", rank, f"Exited with code {code} before finishing"
    if errors:
        return "crashed", errors[0][1], errors[0][2]["message"]
    suspect = min(
        range(len(files)),
        key=lambda rank: (rank not in ending.stopped, _waits_for_peers(files[rank]), files[rank].read_position().beats),
    )
    return "timeout", suspect, f"No progress for {ending.silent_seconds or 0:.0f} s"


def collect(files: Sequence[RankFiles], ending: Ending) -> Launch:
    events = [rank_files.read_events() for rank_files in files]
    ranks = [_rank(rank_files.rank, found) for rank_files, found in zip(files, events, strict=True)]
    # Exit code 0 proves nothing, and a failure after every rank's last measurement loses nothing.
    if all(any(event["event"] == "done" for event in found) for found in events):
        late = [redact(event["message"]) for found in events for event in found if event["event"] == "error"]
        untraced = late and not all(rank.anatomy for rank in ranks)
        return Launch(
            status="ok",
            ranks=ranks,
            notes=[f"The peak has no breakdown, as tracing failed: {late[0]}"] if untraced else [],
        )
    status, index, message = _blame(files, events, ending)
    _, step, phase = files[index].read_position()
    reason, rank = redact(message), files[index].rank
    if status != "unsupported":
        reason = f"{reason.rstrip('.')} (rank {rank}, {phase}{f', step {step}' if step else ''})."
    failure = Failure(reason=reason, rank=rank, phase=phase, step=step or None, log_tail=_log_tail(files[index]))
    return Launch(status=status, failure=failure, ranks=ranks)
