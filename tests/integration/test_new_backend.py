"""Adding a backend takes its description and its engine, and nothing else."""

import json
import shutil

import pytest

import shardbench
from tests.conftest import ROOT, SMALL, cli


def test_two_files_make_a_backend_that_is_checked_reported_and_exported(tmp_path):
    package = shutil.copytree(ROOT / "shardbench", tmp_path / "shardbench")
    shutil.copy(ROOT / "tests/toy_backend/description.py", package / "backends/toy.py")
    engine = shutil.copy(ROOT / "tests/toy_backend/engine.py", package / "worker/engines/toy.py")
    # A second copy forgets to average, which the checks must find.
    (package / "backends/wrong.py").write_text((package / "backends/toy.py").read_text().replace("toy", "wrong"))
    (package / "worker/engines/wrong.py").write_text(engine.read_text().replace(".div_(self.world.size)", ""))
    cases = {
        "plain": {"backends": ["toy", "ddp", "wrong"]},
        "offloaded": {"backends": ["toy"], "offload": "all"},
        "through trainer": {"backends": ["toy"], "driver": "trainer"},
    }
    model = SMALL | {"model_type": "llama", "num_attention_heads": 4}
    scenario = {"model": model, "seq_len": 16, "precision": "fp32", "steps": 1, "cases": cases}
    (tmp_path / "job.json").write_text(json.dumps(scenario | {"backends": ["toy", "ddp", "wrong"]}))

    def run(*arguments):
        return cli(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path))

    done = run("run", "job.json", "--mode=cpu", "--repeats=1", "--format=json")
    toy, ddp, wrong, offloaded, through_trainer = json.loads(done.stdout)
    assert (toy["status"], toy["sharded"], wrong["status"]) == ("ok", False, "invalid"), toy["reason"]
    assert toy["final_loss"] == pytest.approx(ddp["final_loss"], abs=1e-5)
    assert offloaded["reason"] == "toy has no offload."
    assert through_trainer["reason"].startswith("trainer cannot drive toy")

    [folder] = (tmp_path / "results").iterdir()
    assert "toy plain keeps whole weights on every rank" in " ".join(run("explain", folder).stdout.split())
    exported = run("export", folder, "--case=toy plain", "--out=setup")
    assert [file.name for file in (tmp_path / "setup").iterdir()] == ["scenario.yaml"]
    assert "trainer cannot drive toy" in " ".join(exported.stderr.split())
    # The result also opens in an installation that lacks the backend.
    assert set(shardbench.load(folder).figures()) >= {"comparison", "components"}
