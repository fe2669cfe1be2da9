"""Two torchrun agents on loopback stand in for two nodes."""

import socket
import subprocess
import sys
import time

import psutil
import pytest

import shardbench
from shardbench.analysis import metrics
from tests.conftest import SMALL, assert_losses_agree, environment


def test_two_nodes_give_the_losses_of_one_and_a_lost_node_is_recorded(cpu, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "job.yaml").write_text(
        f"model: {SMALL | {'model_type': 'llama', 'num_attention_heads': 4}}\n"
        "seq_len: 32\nprecision: fp32\nwarmup: 2\nsteps: 2\nlearning_rate: 3e-4\n"
        "cases:\n  both: {backends: [ds, fsdp2]}\n  endless: {backends: [ddp], steps: 99999}\n"
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    variables = environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    agents = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", "-m", "shardbench", "run", "job.yaml", "--repeats=1"],
            cwd=tmp_path,
            env=variables,
        )
        for node in range(2)
    ]
    try:
        while not [file for file in tmp_path.glob("results/*/logs/3-*/*/rank-1.jsonl") if '"step"' in file.read_text()]:
            assert [agent.poll() for agent in agents] == [None, None]
            time.sleep(0.1)
        family = [child for agent in agents for child in psutil.Process(agent.pid).children(recursive=True)]
        agents[1].kill()
        assert agents[0].wait(60) != 0
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    assert not [child for child in psutil.wait_procs(family, timeout=5)[1] if child.status() != "zombie"]

    [folder] = (tmp_path / "results").iterdir()
    result = shardbench.load(folder)
    *finished, lost = result.rows()
    assert (lost["status"], "rank 1" in lost["reason"]) == ("killed", True)
    assert [rank.node for rank in result.record.cases[0].launches[0].ranks] == [0, 1]
    [alone] = cpu(model=SMALL, backends=["ddp"], precision="fp32").rows()
    assert [row["final_loss"] for row in finished] == pytest.approx([alone["final_loss"]] * 2, abs=1e-5)


@pytest.mark.parametrize(("users_own", "expected"), [({}, "None"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_only_torchruns_own_thread_limit_is_dropped(users_own, expected):
    rank = (
        "import os; from shardbench.launcher.cluster import membership; "
        "membership.drop_torchruns_thread_limit(); print(os.environ.get('OMP_NUM_THREADS'))"
    )
    # This sets the two variables as torchrun does, in its own process, before it starts a rank.
    agent = (
        "import os, subprocess, sys; os.environ.setdefault('OMP_NUM_THREADS', '1'); "
        f"os.environ['TORCHELASTIC_RUN_ID'] = 'none'; subprocess.run([sys.executable, '-c', {rank!r}])"
    )
    variables = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"} | users_own
    done = subprocess.run([sys.executable, "-c", agent], env=variables, capture_output=True, text=True)
    assert done.stdout.strip() == expected, done.stderr


def test_hybrid_sharding_agrees_and_holds_a_larger_share(cpu):
    options = {"ranks": 4, "ranks_per_node": 2, "batch_size": 1, "precision": "fp32", "grad_clip": 0.5}
    result = cpu(model=SMALL, backends=["fsdp", "fsdp2"], vary={"shard_group": ["all", "node"]}, **options)
    assert_losses_agree(result)
    state = [metrics.breakdown(case).moments["before_update"]["optimizer"] for case in result.record.cases]
    assert state[2:] == pytest.approx([2 * size for size in state[:2]], rel=0.01)
