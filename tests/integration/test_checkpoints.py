import shutil
from types import SimpleNamespace

import pytest

from shardbench import UserError
from tests.conftest import ALL, SMALL, assert_all_ok


def test_every_backend_saves_loads_and_cleans_up(cpu, tmp_path):
    vary = {"checkpoint": ["sharded", "gathered"]}
    result = cpu(model=SMALL, backends=ALL, checkpoint_dir=tmp_path, vary=vary, hook={"name": "note_order_of_calls"})
    assert_all_ok(result)
    for case, row in zip(result.record.cases, result.rows(), strict=True):
        ranks = case.launches[0].ranks
        # A rank may flush a file that another is still writing, so the largest size of each file counts.
        flushed = dict(sorted(file for rank in ranks for file in rank.flushed))
        # No backend's times may leave out the flush to disk, or take in the start of the process group.
        assert sum(flushed.values()) >= 0.95 * row["checkpoint_bytes"]
        assert ranks[0].calls == ["barrier", "probe"]
        # A sharded checkpoint includes Adam's moments. A gathered one is weights alone, in 16 bits under ZeRO-3.
        per_parameter = 12 if row["checkpoint"] == "sharded" else 2 if row["backend"] == "ds" else 4
        assert row["checkpoint_bytes"] == pytest.approx(per_parameter * row["parameters"], rel=0.3)
        assert (
            min(
                row[key]
                for key in ("save_seconds", "load_seconds", "checkpoint_peak_bytes", "checkpoint_host_peak_bytes")
            )
            > 0
        )
    assert not list(tmp_path.iterdir())


def test_a_load_that_does_nothing_ends_invalid(cpu):
    [row] = cpu(model=SMALL, backends=["fsdp2"], checkpoint="sharded", hook={"name": "skip_loading"}).rows()
    assert row["status"] == "invalid"
    assert "not the ones that were saved" in row["reason"]


def test_disk_space_is_checked_first(cpu, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"may need .* free"):
        cpu(model=SMALL, checkpoint="gathered")
