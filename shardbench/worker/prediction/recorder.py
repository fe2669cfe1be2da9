"""Write down what a rank asks of its GPU, as the entries of simulation/trace.py.

Private torch APIs: an op's schema, the numbers of autograd's nodes, and unboxing the process group and the Work object
that a collective's op holds.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.schema.job import Job
from shardbench.simulation import trace
from shardbench.simulation.costs import LARGE_HOST_BYTES
from shardbench.worker.probe.ledger import ON_HOST, Allocation


class Recorder:
    def __init__(self, job: Job) -> None:
        self.entries: list[trace.Entry] = []
        # The streams that Python has entered, each with the number that autograd would then give its next node.
        self._entered: list[tuple[int, int]] = []
        # By their numbers, the autograd nodes that were made on another stream than the main one.
        self._node_streams: dict[int, int] = {}
        self._latest_node_stream = trace.MAIN_STREAM
        # The streams that the main one must wait for when this phase ends.
        self.streams_to_join: set[int] = set()
        self.stream_numbers = itertools.count()
        # Placement counts these.
        self.python_calls = 0
        # The arithmetic of the latest step, without recomputation.
        self.model_flops = 0
        self._node_size = job.node_size
        self.events = 0
        # By process group: its ranks, how many of them share this node, and the stream that NCCL would keep for it.
        self._groups: dict[str, tuple[int, int, int]] = {}
        # By the identity of a Work object: the object, which is kept so that it keeps that identity, and its event.
        self._unfinished: dict[int, tuple[Any, int]] = {}
        # Likewise by the storage of a functional collective's output. NCCL holds the operands until that is waited for.
        self._unawaited: dict[int, tuple[Any, int]] = {}

    def enter_stream(self, stream: int) -> None:
        self._entered.append((stream, torch.autograd._get_sequence_nr()))

    def leave_stream(self) -> None:
        stream, first_node = self._entered.pop()
        for node in range(first_node, torch.autograd._get_sequence_nr()):
            self._node_streams.setdefault(node, stream)

    @property
    def stream(self) -> int:
        """The number of the current CUDA stream."""
        return self._entered[-1][0] if self._entered else self.autograd_stream()

    def autograd_stream(self) -> int:
        """autograd runs each node on the stream of its forward op. FSDP1 makes its views on a stream of its own."""
        node = torch._C._current_autograd_node() if self._node_streams else None
        if node is None:
            return trace.MAIN_STREAM
        # A node that stores a gradient has no number. It was made together with the one that has just run.
        if not node.name().endswith("AccumulateGrad"):
            stream = self._node_streams.get(node._sequence_nr(), trace.MAIN_STREAM)
            if stream not in (trace.MAIN_STREAM, self._latest_node_stream):
                self.wait_for_event(stream, self.record_event(self._latest_node_stream))
                self.streams_to_join.add(stream)
            self._latest_node_stream = stream
        return self._latest_node_stream

    @contextlib.contextmanager
    def summing_gradients(self) -> Iterator[None]:
        """autograd adds up the gradients of a weight that is used twice on the stream of the node that takes them."""
        node = torch._C._current_autograd_node() if self._node_streams and not self._entered else None
        consumers = [consumer._sequence_nr() for consumer, _ in node.next_functions if consumer] if node else []
        stream = next((self._node_streams[number] for number in consumers if number in self._node_streams), None)
        if stream is None:
            yield
            return
        self.wait_for_event(stream, self.record_event(self.stream))
        self.enter_stream(stream)
        yield
        self.leave_stream()

    def end_phase(self) -> None:
        for stream in sorted(self.streams_to_join):
            self.wait_for_event(trace.MAIN_STREAM, self.record_event(stream))
        self.streams_to_join.clear()
        self._latest_node_stream = trace.MAIN_STREAM

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Record into an empty list, and then carry on as if nothing had happened."""
        before = (self.entries, self.python_calls, self.model_flops, self.events)
        self.entries = []
        try:
            yield
        finally:
            self.entries, self.python_calls, self.model_flops, self.events = before

    def flush_calls(self) -> None:
        if self.python_calls:
            self.entries.append(trace.Calls(self.python_calls))
            self.python_calls = 0

    def add(self, entry: trace.Timed) -> None:
        self.flush_calls()
        self.entries.append(entry)

    def record_event(self, stream: int) -> int:
        self.add(trace.Record(stream))
        self.events += 1
        return self.events

    def wait_for_event(self, stream: int, event: int) -> None:
        self.add(trace.Wait(stream, self.events - event))

    def synchronize_event(self, event: int) -> None:
        self.add(trace.Sync(self.events - event))

    def synchronize_stream(self, stream: int) -> None:
        self.synchronize_event(self.record_event(stream))

    def kernel(self, name: str, size: int, location: int) -> None:
        """Work that only reads and writes this many bytes, on a GPU or on the host."""
        if location != ON_HOST:
            self.add(trace.Kernel(name, self.stream, size))
        elif size >= LARGE_HOST_BYTES:
            self.add(trace.HostOp(name, size))

    def copy(
        self, size: int, source: Allocation | None, target: Allocation | None, non_blocking: bool, pins: bool = False
    ) -> None:
        """Between two locations. A tensor without an allocation is on the host."""
        on_host = [each for each in (source, target) if each is None or each.location == ON_HOST]
        if not on_host:
            self.add(trace.Copy(self.stream, size, "between GPUs"))
            return
        is_pinned = bool(on_host[0] and on_host[0].is_pinned) or (pins and on_host[0] is target)
        self.add(trace.Copy(self.stream, size, "to the GPU" if on_host[0] is source else "to the host", is_pinned))
        # The driver returns early from a small copy to the GPU even if the memory is pageable.
        returns_early = is_pinned or (on_host[0] is source and size < LARGE_HOST_BYTES)
        if not (non_blocking and returns_early):
            self.synchronize_stream(self.stream)

    def _describe_group(self, group: Any) -> tuple[int, int, int]:
        if group.group_name not in self._groups:
            ranks = dist.get_process_group_ranks(group)
            node = dist.get_rank() // self._node_size
            local_ranks = sum(rank // self._node_size == node for rank in ranks)
            self._groups[group.group_name] = (len(ranks), local_ranks, next(self.stream_numbers))
        return self._groups[group.group_name]

    def collective(self, name: str, op: Any, args: Any, size: int, result: Any) -> None:
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        if op.namespace == "c10d":
            group = dist.ProcessGroup.unbox(given["process_group"])
        else:
            group = given["group_name"]
            if isinstance(group, str):
                group = dist.distributed_c10d._resolve_process_group(group)
        ranks, local_ranks, own_stream = self._describe_group(group)
        work = result[-1] if isinstance(result, tuple) else result
        is_functional = op.namespace != "c10d"
        if name == "all_to_all" and sum(map(bool, given.get("input_split_sizes", ()))) == 1:
            # All of it goes to one rank, as around a ring.
            name = "send_receive"
        if not is_functional and (isinstance(work, Tensor | list | None) or not given.get("async_op", True)):
            self.add(trace.Collective(name, self.stream, size, ranks, local_ranks))
            return
        self.wait_for_event(own_stream, self.record_event(self.stream))
        self.add(trace.Collective(name, own_stream, size, ranks, local_ranks))
        event = self.record_event(own_stream)
        if is_functional:
            for output in result if isinstance(result, list) else [result]:
                self._unawaited[output.untyped_storage()._cdata] = ((args, result), event)
        else:
            work = dist.Work.unbox(work)
            self._unfinished[id(work)] = (work, event)

    def wait_for_output(self, output: Tensor) -> None:
        if unawaited := self._unawaited.pop(output.untyped_storage()._cdata, None):
            self.wait_for_event(self.stream, unawaited[1])

    def event_of(self, work: Any) -> int | None:
        """The event that ends an asynchronous collective."""
        return self._unfinished.get(id(work), (None, None))[1]
