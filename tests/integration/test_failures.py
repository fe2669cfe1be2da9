"""A failure is a result, with the right status and the right rank; and nothing is left behind."""

import errno
import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

import shardbench
from shardbench.launcher import outcomes, recording, runner
from shardbench.schema import store
from shardbench.schema.events import ErrorEvent, RankFiles, Reporter
from tests.conftest import ROOT, SMALL, Bench, command, environment, statuses

SMALL_MODEL = [f"--set=model.{key}={value}" for key, value in SMALL.items()]


@pytest.mark.parametrize(
    ("how", "status", "evidence"),
    [
        ("raise", "crashed", "ValueError: planted"),
        ("kill", "killed", "SIGKILL"),
        ("segfault", "crashed", "SIGSEGV"),
        ("exit 0", "crashed", "Exited with code 0"),
        ("cut line", "crashed", "Exited with code 3"),
        ("device full", "oom_device", "2.00 GiB"),
        ("host full", "oom_host", "host memory"),
        ("hang", "timeout", "No progress"),
        ("stop", "timeout", "No progress"),
    ],
)
def test_a_failing_rank_is_blamed_and_the_next_case_runs(cpu, how, status, evidence):
    hook = {"name": "misbehave", "how": how, "backend": "fsdp", "rank": 1}
    timeout = 3 if status == "timeout" else None
    result = cpu(model=SMALL, backends=["fsdp", "ddp"], repeats=2 if how == "raise" else 1, hook=hook, timeout=timeout)
    assert statuses(result) == {"fsdp": status, "ddp": "ok"}
    [launch] = result.record.cases[0].launches
    assert (launch.failure.rank, launch.failure.phase, launch.failure.step) == (1, "backward", 3)
    assert evidence in result.rows()[0]["reason"]
    assert result.ok == status.startswith("oom")
    assert psutil.Process(cpu.server._process.pid).children() == []
    if how == "hang":
        assert "in hang" in launch.failure.log_tail


def test_a_lost_fork_server_is_replaced_and_secrets_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDBENCH_TEST_TOKEN", "s3cr3t-value-123")
    bench = Bench("cpu", tmp_path)
    with bench.server:
        leaky = bench(model=SMALL, backends=["ddp"], hook={"name": "misbehave", "how": "raise"})
        result = bench(
            model=SMALL,
            backends=["fsdp", "ddp"],
            hook={"name": "misbehave", "how": "kill server", "backend": "fsdp", "rank": 0},
        )
    assert statuses(result) == {"fsdp": "killed", "ddp": "ok"}
    assert "planted, with [redacted]" in leaky.rows()[0]["reason"]
    assert not [file for file in leaky.path.rglob("*.*") if b"s3cr3t" in file.read_bytes()]


def test_sigkill_is_out_of_memory_only_if_the_kernel_says_so(tmp_path):
    files = [RankFiles(tmp_path, rank) for rank in range(2)]
    Reporter(files[0]).emit(ErrorEvent(status="crashed", message="RuntimeError: Connection closed by peer"))
    for oom_killed, status in ((True, "oom_host"), (False, "killed")):
        launch = outcomes.collect(files, outcomes.Ending([1, -signal.SIGKILL], oom_killed))
        assert (launch.status, launch.failure.rank) == (status, 1)


def start_a_long_run(folder):
    (folder / "tmp").mkdir(parents=True)
    arguments = [
        "run",
        "tiny",
        "--mode=cpu",
        "--backends=ddp,fsdp",
        "--repeats=1",
        "--vary=steps=1,99999",
        *SMALL_MODEL,
    ]
    variables = environment(TMPDIR=str(folder / "tmp"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A test run in the background would pass on its own deafness to Ctrl-C.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command(*arguments), cwd=folder, env=variables, text=True, preexec_fn=listen, **pipes)


def test_ctrl_c_keeps_what_finished_and_a_killed_parent_leaves_nothing(tmp_path):
    """Two runs at once, which also shows that they do not collide."""
    runs = {how: start_a_long_run(tmp_path / how.name) for how in (signal.SIGINT, signal.SIGKILL)}
    for how, process in runs.items():
        folder = tmp_path / how.name
        while not [file for file in folder.glob("results/*/logs/3-*/*/rank-1.jsonl") if '"step"' in file.read_text()]:
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {c.laddr.ip for child in family for c in child.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        process.send_signal(how)
        output, errors = process.communicate()
        deadline = time.monotonic() + 20
        while any(child.is_running() and child.status() != "zombie" for child in family):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        result = shardbench.load(next(folder.glob("results/*")))
        assert list(statuses(result).values()) == ["ok", "ok", "interrupted", "interrupted"]
        assert not list(folder.glob("tmp/shardbench-*"))
        if how == signal.SIGINT:
            assert process.returncode == 130
            assert "did not finish" in output
            assert "Traceback" not in errors


def test_an_interrupted_run_resumes_without_redoing_launches(cpu, monkeypatch):
    record = runner.Runner._record

    def record_then_interrupt(self, index, outcome):
        record(self, index, outcome)
        if outcome.order == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(recording.Interrupted) as stop:
        patch.setattr(runner.Runner, "_record", record_then_interrupt)
        shardbench.run("tiny", model=SMALL, backends=["fsdp", "ddp"], **cpu.defaults | {"repeats": 2})
    before = shardbench.load(stop.value.folder)
    cpu.plant(None)
    after = shardbench.resume(stop.value.folder, server=cpu.server, quiet=True)
    assert [row["launches"] for result in (before, after) for row in result.rows()] == [1, 2, 2, 2]
    assert after.record.finished
    assert after.record.cases[1].launches == before.record.cases[1].launches


def test_resume_refuses_a_model_that_was_edited(cpu, tmp_path):
    source = tmp_path / "mine.py"
    source.write_text((ROOT / "tests/custom_models.py").read_text())
    result = cpu(f"{source}:regressor", backends=["ddp"], seq_len=4)
    store.save(result.record.model_copy(update={"finished": False}), result.path)
    source.write_text(source.read_text().replace("Tanh", "ReLU"))
    with pytest.raises(shardbench.UserError, match="has changed since that run began"):
        shardbench.resume(result.path, trust_code=True, server=cpu.server, quiet=True)


def test_a_full_disk_keeps_what_was_saved(tmp_path, monkeypatch):
    def fill_up(descriptor, fsync=os.fsync):
        if '"status":"ok"' in "".join(file.read_text() for file in tmp_path.glob("*/result.json")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(shardbench.UserError, match="No space left on device"):
        shardbench.run("tiny", model=SMALL, backends=["ddp", "fsdp"], mode="cpu", steps=1, out=tmp_path, quiet=True)
    assert statuses(shardbench.load(next(tmp_path.iterdir()))) == {"ddp": "ok", "fsdp": "interrupted"}
