"""Benchmarks, each as a ratio to a baseline taken in the same run: `python -m pytest -m speed -s`.

They assert that the work was done, never how long it took.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

import pytest

import shardbench
from shardbench.interop import importer
from shardbench.report import bundle
from shardbench.report.html import dashboard
from tests.conftest import ALL, SMALL, assert_all_ok, cli, environment
from tests.editing import saved, scaled
from tests.planning import ZERO3, written

pytestmark = pytest.mark.speed
LLAMA_7B = "model={model_type: llama}"
LONG_ROWS = {"batch_size": 1, "seq_len": 8192, "activation_checkpointing": True}
LLAMA_200B = {
    "model_type": "llama", "hidden_size": 14336, "intermediate_size": 43008, "num_hidden_layers": 86,
    "num_attention_heads": 112, "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
LINEAR_ATTENTION_27B = {
    "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64,
    "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320,
    "linear_num_key_heads": 16, "linear_num_value_heads": 48,
}  # fmt: skip
LARGE_JOBS = {
    "200B on 2048 ranks": {"model": LLAMA_200B, "ranks": 2048, "backends": ["ds", "fsdp2"], **LONG_ROWS},
    "a small model accumulated 256x": {"model": {"model_type": "llama", **SMALL}, "grad_accum": 256},
    "7B accumulated 256x": {"model": {"model_type": "llama"}, "grad_accum": 256},
    "27B with linear attention": {"model": LINEAR_ATTENTION_27B, "lora": {"r": 16}, "backends": ["fsdp2"], **LONG_ROWS},
}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def show(benchmark, **ratios):
    benchmark.extra_info.update(ratios)
    print(
        f"\n{benchmark.name}: {benchmark.stats['median']:.3f} s",
        *(f"{name}={value:.3f}" for name, value in ratios.items()),
    )


def succeed(*arguments, cwd=None):
    done = cli(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def unit_seconds(tmp_path_factory):
    """The shortest prediction there is, which is nearly all imports."""
    folder = tmp_path_factory.mktemp("unit")
    return median(seconds(lambda: succeed("predict", "tiny", "--backends=fsdp", cwd=folder)) for _ in range(3))


def test_ten_launches_against_torchrun(benchmark, tmp_path):
    by_hand = {backend: [] for backend in ALL}

    def run_by_hand():
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        for backend in ALL * 2:
            command = [*torchrun, str(Path(__file__).with_name("plain_script.py")), backend]
            variables = environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", PYTHONWARNINGS="ignore")
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            # DeepSpeed's ranks can abort as Python exits, so it is the last line that shows that the work was done.
            assert "step_seconds" in done.stdout, done.stderr
            by_hand[backend].append(float(done.stdout.rpartition("step_seconds")[2]))

    baseline = seconds(run_by_hand)
    arguments = [
        "run",
        "tiny",
        "--mode=cpu",
        "--set=precision=fp32",
        f"--backends={','.join(ALL)}",
        "--repeats=2",
        "--format=json",
    ]
    rows = json.loads(benchmark.pedantic(succeed, arguments, {"cwd": tmp_path}))
    assert [row["status"] for row in rows] == ["ok"] * 5
    steps = {f"step_{row['backend']}": row["step_seconds"] / fmean(by_hand[row["backend"]]) for row in rows}
    show(benchmark, times_sooner=baseline / benchmark.stats["median"], **steps)


def test_the_probe_against_a_bare_loop(benchmark, cpu):
    options = {"backends": ["ddp"], "ranks": 1, "steps": 600, "hook": {"name": "alternate_with_a_bare_loop"}}
    result = benchmark.pedantic(cpu, kwargs=options)
    [rank] = result.record.cases[0].launches[0].ranks
    probed = [step.seconds for step in rank.steps if step.timed]
    assert len(probed) == len(rank.bare_seconds) == 600
    show(benchmark, probed_over_bare=median(ours / bare for ours, bare in zip(probed, rank.bare_seconds, strict=True)))


@pytest.mark.parametrize(
    "arguments",
    [["tiny"], ["llama-3-8b", "--set", LLAMA_7B], ["llama-3-70b", "--ranks=64"]],
    ids=["tiny", "7b", "70b"],
)
def test_predicting_four_backends(benchmark, unit_seconds, tmp_path, arguments):
    assert "Predicted for" in benchmark.pedantic(succeed, ["predict", *arguments], {"cwd": tmp_path}, rounds=2)
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


@pytest.mark.parametrize("name", LARGE_JOBS)
def test_predicting_a_large_job(benchmark, unit_seconds, tmp_path, name):
    (tmp_path / "job.yaml").write_text(json.dumps(LARGE_JOBS[name]))
    rows = json.loads(benchmark.pedantic(succeed, ["predict", "job.yaml", "--format=json"], {"cwd": tmp_path}))
    assert all(row["peak_allocated_bytes"] for row in rows)
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


def test_five_gpus_against_one(benchmark, tmp_path):
    arguments = ["run", "codegen-2b", "--backends=ds,fsdp", "--mode=predicted", "--format=json"]
    one = median(seconds(lambda: succeed(*arguments, "--gpu=h100", cwd=tmp_path)) for _ in range(3))
    five = [*arguments, "--gpu=h100,a100-80,l40s,b200,rtx-4090"]
    rows = json.loads(benchmark.pedantic(succeed, five, {"cwd": tmp_path}, rounds=3))
    assert len({row["step_seconds"] for row in rows}) == 10
    show(benchmark, over_one_gpu=benchmark.stats["median"] / one)


def test_predicting_from_python_on_a_shared_server(benchmark, unit_seconds, predict):
    assert_all_ok(benchmark.pedantic(predict, ["codegen-2b"], rounds=2, warmup_rounds=1))
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


@pytest.mark.parametrize(
    "arguments",
    [
        ["gpt2", "--gpu-memory=4GiB"],
        ["llama-3-8b", "--gpu=h100", "--seq-len=4096"],
        ["llama-3-8b", "--gpu-memory=40GiB"],
    ],
    ids=" ".join,
)
def test_fit(benchmark, unit_seconds, tmp_path, arguments):
    answer = benchmark.pedantic(succeed, ["fit", *arguments, "--ranks=8"], {"cwd": tmp_path})
    assert "a GPU, use" in " ".join(answer.split())
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


def test_fit_over_three_gpus(benchmark, unit_seconds, tmp_path):
    arguments = ["fit", "llama-3-8b", "--gpu=h100,a100-80,l40s", "--ranks=auto", "--tokens=1B", "--price=2"]
    assert "For the lowest cost" in benchmark.pedantic(succeed, arguments, {"cwd": tmp_path})
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


@pytest.mark.parametrize("command", ["--help", "list", "inspect", "explain", "compare", "export", "report"])
def test_commands_without_torch(benchmark, unit_seconds, tiny_fp32, tmp_path, command):
    result = tiny_fp32.path
    operands = {"inspect": [written(tmp_path, ZERO3)], "explain": [result], "compare": [result, result]}
    operands |= {name: [result, "--out", tmp_path] for name in ("export", "report")}
    assert benchmark.pedantic(succeed, [command, *operands.get(command, [])], rounds=3)
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


@pytest.mark.parametrize("call", ["summary", "explain", "compare", "inspect", "report"])
def test_python_calls_without_torch(benchmark, unit_seconds, tiny_fp32, tmp_path, call):
    file = written(tmp_path, ZERO3)
    calls = {
        "summary": lambda: len(shardbench.load(tiny_fp32.path).summary()),
        "explain": tiny_fp32.explain,
        "compare": lambda: shardbench.compare(tiny_fp32, tiny_fp32).findings,
        "inspect": lambda: importer.read(file).keys,
        "report": lambda: bundle.build([tiny_fp32.record], tmp_path),
    }
    assert benchmark.pedantic(calls[call], rounds=3, warmup_rounds=1)
    show(benchmark, units=benchmark.stats["median"] / unit_seconds)


def test_a_dashboard_of_1000_results_against_one_of_100(benchmark, cpu, tmp_path):
    run = cpu(repeats=3, warmup=3, steps=10).record
    variants = [scaled(run, "ds", memory=1 + step / 20) for step in range(10)]
    for number in range(1000):
        dated = variants[number // 100].model_copy(
            update={"started": f"2027-01-01T00:{number // 60:02}:{number % 60:02}Z"}
        )
        saved(dated, tmp_path / ("all/few" if number < 100 else "all/rest") / str(number))
    dashboard.build(tmp_path / "all/few/0", tmp_path / "warm")
    few = seconds(lambda: dashboard.build(tmp_path / "all/few", tmp_path / "small"))
    benchmark.pedantic(succeed, ["dashboard", tmp_path / "all", "--out", tmp_path / "site"])
    assert len(list(tmp_path.glob("site/runs/*"))) == 1000
    show(benchmark, times_100_results=benchmark.stats["median"] / few)


def test_the_plugins_cost_to_an_unrelated_pytest_run(benchmark, tmp_path):
    (tmp_path / "test_nothing.py").write_text("def test_nothing(): pass")

    def run(*options):
        return subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True).returncode

    without = median(seconds(lambda: run("-p", "no:shardbench")) for _ in range(7))
    assert benchmark.pedantic(run, rounds=7) == 0
    show(benchmark, over_without=benchmark.stats["median"] / without)
