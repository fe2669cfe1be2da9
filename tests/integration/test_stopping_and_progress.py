"""What long work says while it runs, and what a stopped `fit` leaves."""

import itertools
import signal
import subprocess

import pytest

import shardbench
from shardbench.cli.app import app
from shardbench.commands.fit.estimates import Estimates
from shardbench.launcher.progress import Display
from shardbench.launcher.runner import Runner
from tests.conftest import SMALL, command, environment
from tests.integration.test_fit import NO_LEVERS, T5_ON_FSDP2, fit, skip_if_trainer_can_wrap_t5


def test_progress_gives_the_same_verdict_as_the_table(predict, capsys):
    result = predict(model=SMALL, backends=["fsdp"], vary={"gpu_memory": ["1540MiB", "8GiB"]}, quiet=False)
    assert [case.status for case in result.record.cases] == ["oom_device", "ok"]
    errors = capsys.readouterr().err
    assert "1540MiB: does not fit (" in errors
    assert "8GiB: fits (" in errors


def stopped_at_first_prediction(predict, monkeypatch, limit, **options):
    record = Runner._record

    def record_then_interrupt(self, index, outcome):
        record(self, index, outcome)
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "_record", record_then_interrupt)
    monkeypatch.setattr("shardbench.launcher.local.LocalLauncher.close", lambda self: None)
    with pytest.raises(KeyboardInterrupt) as stop:
        fit(predict, limit, backends=["fsdp"], driver="native", **NO_LEVERS | options)
    return stop.value.answer


def test_a_stopped_fit_that_has_found_nothing_does_not_say_that_nothing_fits(predict, monkeypatch):
    answer = stopped_at_first_prediction(predict, monkeypatch, "3700MiB", gpu="a100-40")
    assert answer.rows() == []
    assert answer.conclusion().endswith("One may still exist.")
    assert "The leanest needs" in " ".join(answer.notes)
    assert [case.status for case in shardbench.load(answer.result.path).record.cases] == ["oom_device"]


def test_a_stopped_comparison_of_gpus_names_those_that_it_did_not_reach(predict, monkeypatch):
    answer = stopped_at_first_prediction(predict, monkeypatch, None, gpu=["h100", "l40s"], model=SMALL)
    assert [row["gpu"] for row in answer.rows()] == ["h100"]
    assert "4 x l40s: no setup was predicted." in answer.notes
    assert answer.conclusion().startswith("fit was stopped")


def test_sigterm_leaves_the_best_setup_so_far(tmp_path):
    arguments = command("fit", "tiny", "--gpu=h100", "--backends=fsdp", "--set=driver=native", "--batch-size=1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment(), text=True, **pipes) as process:
        assert any("predicted, 1 within" in line and "Still" not in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        output, errors = process.communicate()
    assert process.returncode == 130, errors
    assert "3.74M parameters, all trained" in output.splitlines()[0]
    assert "fit was stopped, so a better setup may exist" in " ".join(output.split())
    result = shardbench.load(tmp_path / "results/latest")
    assert [(row["status"], row["mode"]) for row in result.rows()] == [("ok", "predicted")]
    assert not result.record.finished
    assert (result.path / "winner/scenario.yaml").exists()


def test_a_stop_while_a_search_takes_in_a_prediction_keeps_the_earlier_ones(predict, monkeypatch):
    learn = Estimates.learn
    calls = itertools.count()

    def interrupt_the_second(*args):
        if next(calls) == 1:
            raise KeyboardInterrupt
        learn(*args)

    monkeypatch.setattr(Estimates, "learn", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt) as stop:
        fit(predict, None, gpu="h100", model=SMALL, backends=["fsdp", "ddp"], driver="native", **NO_LEVERS)
    assert [row["backend"] for row in stop.value.answer.rows()] == ["fsdp"]


def test_a_stopped_fit_keeps_the_starting_setup_and_says_why_the_others_failed(predict, monkeypatch):
    def interrupt_when_one_fits(display, text, is_needed=False):
        if "1 within" in text:
            raise KeyboardInterrupt

    skip_if_trainer_can_wrap_t5(predict)
    monkeypatch.setattr(Display, "milestone", interrupt_when_one_fits)
    monkeypatch.setattr("shardbench.hardware.host.usable_cores", lambda: 2)
    monkeypatch.setattr("shardbench.commands.fit.space.trainer_is_likely_to_fail", lambda job: False)
    with pytest.raises(KeyboardInterrupt) as stop:
        fit(predict, "80GB", **T5_ON_FSDP2)
    answer = stop.value.answer
    assert answer.conclusion().endswith("The starting setup (fsdp2) fits.")
    assert "The last one failed" in " ".join(answer.notes)
    assert "It also tried" not in " ".join(answer.notes)
    assert [case.status for case in shardbench.load(answer.result.path).record.cases] == ["ok"]


def test_a_fit_that_is_stopped_before_any_prediction_says_so(tmp_path, monkeypatch, capsys):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("shardbench.commands.fit.question.drafts_of", interrupt)
    with pytest.raises(SystemExit) as end:
        app(["fit", "tiny", "--gpu=h100", f"--out={tmp_path}"])
    assert end.value.code == 130
    assert "fit was stopped" in capsys.readouterr().err
