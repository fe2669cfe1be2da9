"""How a rank reports to its launcher: a file of JSON lines, and a few shared bytes that say where it is."""

import json
import mmap
import struct
import time
from pathlib import Path
from typing import Any, NamedTuple

_POSITION = struct.Struct("qq16s")


class Position(NamedTuple):
    beats: int = 0
    step: int = 0
    phase: str = "start"


class RankFiles(NamedTuple):
    folder: Path
    rank: int

    @property
    def log(self) -> Path:
        return self.folder / f"rank-{self.rank}.log"

    @property
    def events(self) -> Path:
        return self.folder / f"rank-{self.rank}.jsonl"

    @property
    def position(self) -> Path:
        return self.folder / f"rank-{self.rank}.position"

    def read_events(self) -> list[dict[str, Any]]:
        """Every complete line; a rank that dies may leave the last one cut."""
        text = self.events.read_bytes() if self.events.exists() else b""
        return [json.loads(line) for line in text.split(b"\n")[:-1]]

    def read_position(self) -> Position:
        data = self.position.read_bytes() if self.position.exists() else b""
        if len(data) != _POSITION.size:
            return Position()
        beats, step, phase = _POSITION.unpack(data)
        return Position(beats, step, phase.rstrip(b"\0").decode())


class Reporter:
    def __init__(self, files: RankFiles, position_file: Path | None = None) -> None:
        self.position = Position()
        self._events = files.events.open("ab", buffering=0)
        with (position_file or files.position).open("w+b", buffering=0) as file:
            file.write(_POSITION.pack(0, 0, b"start"))
            self._shared = mmap.mmap(file.fileno(), _POSITION.size)

    def move(self, phase: str | None = None, step: int | None = None) -> None:
        """Show progress. This makes no system call, so a timed step can afford it."""
        now = self.position
        self.position = now = Position(now.beats + 1, now.step if step is None else step, phase or now.phase)
        _POSITION.pack_into(self._shared, 0, now.beats, now.step, now.phase.encode())

    def emit(self, event: str, **fields: Any) -> None:
        self._events.write(json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n")
