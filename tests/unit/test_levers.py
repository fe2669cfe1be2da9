"""How the memory levers are spelt, refused and exported."""

import json
from itertools import pairwise

import pytest
import yaml

from shardbench.backends.limits import why_unsupported
from shardbench.errors import UserError
from shardbench.planning import catalog, expansion
from tests.planning import job_of, written
from tests.unit.test_export import exported, launched_arguments


@pytest.mark.parametrize(
    ("spelling", "optimizer", "kernel"),
    [
        ("adamw_torch", "adamw", "foreach"),
        ("AdamW_Torch_Fused", "adamw", "fused"),
        ("adamw_bnb_8bit", "adamw-8bit", "loop"),
        ("adamw_8bit", "adamw-8bit", "loop"),
        ("paged_adamw_8bit", "paged-adamw-8bit", "loop"),
        ("paged_adamw_32bit", "paged-adamw", "loop"),
    ],
)
def test_transformers_spellings_are_read_and_exported_as_the_same_job(tmp_path, spelling, optimizer, kernel):
    job = job_of(backends="ddp", optimizer=spelling)
    assert (job.optimizer, job.optimizer_kernel) == (optimizer, kernel)
    arguments = launched_arguments(tmp_path, exported(backends="ddp", optimizer=spelling).files)
    flag = dict(pairwise(arguments)).get("--optim", "adamw_torch_fused")
    again = job_of(backends="ddp", optimizer=flag)
    assert (again.optimizer, again.optimizer_kernel) == (optimizer, kernel)


def test_two_spellings_that_differ_in_their_kernel_stay_two_cases():
    vary = {"optimizer": ["adamw_torch", "adamw_torch_fused"]}
    assert len(expansion.expand(catalog.find("tiny"), {"backends": "ddp"}, vary)) == 2


def test_a_wrong_kind_of_checkpointing_lists_the_right_ones():
    assert job_of(backends="ddp", activation_checkpointing="Selective").activation_checkpointing == "selective"
    with pytest.raises(UserError, match="true, false or selective"):
        job_of(backends="ddp", activation_checkpointing="some")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kernels": "liger", "mode": "cpu"}, "Triton"),
        ({"activation_offload": True, "mode": "cpu"}, "on the host already"),
        ({"optimizer": "paged-adamw-8bit", "mode": "cpu"}, "optimizer=adamw-8bit"),
        ({"optimizer": "paged-adamw", "offload": "optimizer"}, "only state that is on a GPU"),
        ({"optimizer": "adamw-8bit", "backends": "fsdp2"}, "sharded tensors"),
        ({"optimizer": "adamw-8bit", "optimizer_kernel": "fused"}, "no fused kernel"),
        ({"optimizer": "muon", "backends": "fsdp"}, "as a matrix"),
        ({"optimizer": "muon", "backends": "fairscale"}, "as a matrix"),
        ({"attention": "flash_attention_2", "precision": "fp32"}, "16-bit"),
        ({"attention": "flash_attention_2", "precision": "fp16", "gpu": "t4"}, "Ampere"),
        ({"attention": "flash_attention_3", "gpu": "a100-80"}, "Hopper"),
        ({"attention": "eager", "kernels": "liger", "activation_checkpointing": "selective"}, "eager attention has"),
        ({"deepspeed": {"zero_optimization": {"zero_quantized_weights": True}}, "mode": "cpu"}, "CUDA kernels"),
    ],
)
def test_a_lever_that_cannot_run_is_refused_with_the_reason(settings, words):
    assert words in why_unsupported(job_of(**{"backends": "ds", "mode": "predicted"} | settings))


def test_zero_gets_its_own_muon():
    job = job_of(backends="ds", optimizer="muon")
    assert why_unsupported(job) is None
    config = json.loads(exported(backends="ds", optimizer="muon").files["ds_config_trainer.json"])
    assert (config["optimizer"]["type"], config["zero_optimization"]["reduce_scatter"]) == ("Muon", False)


def test_levers_that_trainer_has_flags_for_are_exported_as_flags(tmp_path):
    files = exported(backends="fsdp2", kernels="liger", activation_checkpointing=True, activation_offload=True).files
    arguments = " ".join(launched_arguments(tmp_path, files))
    for words in ("--use_liger_kernel true", "--gradient_checkpointing true", '{"offload": true'):
        assert words in arguments
    assert "--module" not in arguments
    # Trainer refuses to checkpoint when accelerate does so too.
    assert not yaml.safe_load(files["accelerate.yaml"])["fsdp_config"]["fsdp_activation_checkpointing"]


def test_the_other_levers_are_passed_to_the_module_that_runs_the_script(tmp_path):
    keys = {"loss": "chunked", "activation_checkpointing": "selective", "kernels": "liger"}
    arguments = launched_arguments(tmp_path, exported(backends="fsdp2", **keys).files, "mine.py")
    _, given, script = arguments[arguments.index("--module") + 1 :][:3]
    assert (json.loads(given), script) == (keys, "mine.py")
    assert not {"--use_liger_kernel", "--gradient_checkpointing"} & set(arguments)


def test_accelerates_offloaded_checkpoints_are_read(tmp_path):
    keys = {"fsdp_version": 2, "fsdp_activation_checkpointing": True, "fsdp_activation_checkpointing_offload": True}
    keys["fsdp_auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
    job = job_of(written(tmp_path, {"distributed_type": "FSDP", "num_processes": 2, "fsdp_config": keys}))
    assert (job.activation_checkpointing, job.activation_offload) == (True, True)
