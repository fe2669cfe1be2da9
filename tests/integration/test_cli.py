"""The command line, from outside."""

import csv
import json
import subprocess
import sys

import pytest

import shardbench
from tests.conftest import SMALL, cli, environment

COLUMNS = """case backend mode ranks status reason parameters peak_allocated_bytes peak_reserved_bytes setup_peak_bytes
host_peak_bytes step_seconds tokens_per_second first_loss final_loss""".split()  # noqa: SIM905


def test_run_prints_only_its_answer_on_stdout(tmp_path):
    small = [f"--set=model.{key}={value}" for key, value in SMALL.items()]
    done = cli(
        "run",
        "tiny",
        "--mode=cpu",
        "--backends=ds,fsdp",
        "--vary=stage=1",
        "--repeats=1",
        "--format=json",
        *small,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert list(first)[: len(COLUMNS)] == COLUMNS
    assert (first["status"], first["stage"], first["peak_reserved_bytes"]) == ("ok", 1, None)
    assert (second["status"], second["peak_allocated_bytes"]) == ("unsupported", None)
    [folder] = (tmp_path / "results").iterdir()
    assert folder.name in done.stderr
    assert len(done.stderr.splitlines()) < 8
    assert {file.name for file in folder.rglob("*.*")} == {"result.json", "comparison.png", "rank-0.log", "rank-1.log"}
    assert list(shardbench.load(folder).summary().columns) == list(first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "tiny", "--backends", "deepspeed,fsdp"], "Did you mean 'ds'"),
        (["run", "tiny", "--set", "seq_length=8"], "Did you mean 'seq_len'"),
        (["run", "tiny", "--set", "mode=cpu"], "Unknown key 'mode'"),
        (["run", "tiny", "--set", "seq_len"], "KEY=VALUE"),
        (["run", "tiny", "--mode", "predict"], "Did you mean 'predicted'"),
        (["run", "tiny", "--repeats", "0"], "repeats cannot be 0"),
        (["run", "tiny", "--format", "xml"], "no format 'xml'"),
        (["run", "missing.yaml"], "no file or folder"),
        (["explain", "missing"], "Cannot read missing"),
        (["dashboard", ".", "--out", "site"], "no result.json"),
    ],
)
def test_bad_input_exits_2_with_a_next_step(tmp_path, arguments, message):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_only_the_worker_imports_torch(tiny_fp32, tmp_path):
    script = f"""
import sys
import shardbench.cli, shardbench.pytest_plugin
for command in (["--help"], ["list"]):
    shardbench.cli.app(command, standalone_mode=False)
assert not {{"torch", "pandas", "scipy", "matplotlib"}} & set(sys.modules)
result = {str(tiny_fp32.path)!r}
for command in (["explain", result], ["compare", result, result], ["dashboard", result, "--out", "site"]):
    shardbench.cli.app(command, standalone_mode=False)
import shardbench.commands.api, shardbench.report.bundle
assert "torch" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, env=environment()
    )
    assert done.returncode == 0, done.stderr
    assert "codegen-2b" in done.stdout


def test_csv_has_the_columns_of_json(tiny_fp32):
    rows = list(csv.DictReader(cli("report", tiny_fp32.path, "--format=csv").stdout.splitlines()))
    assert list(rows[0]) == list(tiny_fp32.rows()[0])
    assert (rows[0]["peak_reserved_bytes"], rows[0]["mode"]) == ("", "cpu")


def test_doctor_trains_each_backend():
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All-reduce of" in done.stdout
    assert [line.split()[1] for line in done.stdout.splitlines()[-6:]] == ["ok"] * 6
