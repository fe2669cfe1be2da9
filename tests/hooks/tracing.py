"""Faults in the tracer, and looks inside it."""

import math
import os
import resource

import psutil
import torch
import torch.distributed as dist

from shardbench.worker import world
from shardbench.worker.engines import uneven_shards
from shardbench.worker.engines.base import Engine
from shardbench.worker.patches import fake_process_group
from shardbench.worker.patches.patch import patch
from shardbench.worker.prediction import rank_slices, scans, sharding_rules
from shardbench.worker.prediction.repeats import Repeats
from shardbench.worker.probe.probe import Probe
from tests.hooks.wrapping import before


def mix_devices(**_):
    before(Engine, "backward", lambda engine, loss, is_last: loss.expand(3) + torch.ones(3))


def fake_process_group_on_cpu(job, **_):
    """The emulated mode's collectives, on the CPU."""

    def join(backend, rendezvous):
        fake_process_group.join(4)
        return 0, 4

    os.environ["WORLD_SIZE"] = "4"
    vars(job)["ranks"] = 4
    world.join_group = join


def trace_every_rank(**_):
    uneven_shards.heaviest_ranks = lambda engine, ranks: list(range(ranks))


def limit_address_space(spare_bytes, **_):
    """As `ulimit -v` does, leaving this much beyond what the libraries have mapped."""
    limit = psutil.Process().memory_info().vms + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def report_timeouts(reporter, **_):
    """How many seconds a rank would wait on the store, and in a group that a library makes for itself."""

    def report(probe):
        store = dist.distributed_c10d._get_default_store()
        group = dist.new_group()._get_backend(torch.device("cpu"))
        reporter.report(timeouts=[store.timeout.total_seconds(), group.options._timeout.total_seconds()])

    before(Probe, "end_setup", report)


def take_no_shortcuts(**_):
    """Trace every micro-batch, every rank's slice and every layer's scan."""
    scans.SCANS.clear()
    patch(sharding_rules, "install", lambda: None, "the test compares with a full trace")
    patch(Repeats, "can_repeat", lambda repeats: False, "the test compares with a full trace")
    patch(rank_slices, "FEWEST_RANKS", math.inf, "the test compares with a full trace")


def count_replayed_scans(reporter, **_):
    replays = []
    before(scans.Scan, "_replay", lambda *_: replays.append(None))
    before(Probe, "report_done", lambda *_: reporter.report(replayed_scans=len(replays)))
