"""Users' DeepSpeed and accelerate files: read, run, and written out again."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

from shardbench import UserError
from shardbench.analysis import metrics
from shardbench.backends.limits import why_unsupported
from shardbench.commands import api, export
from shardbench.documents import merge, nest
from shardbench.interop import deepspeed_export, importer
from shardbench.planning import expansion
from shardbench.planning.catalog import Entry
from shardbench.planning.resolve import resolve
from shardbench.report import inspection
from shardbench.schema.job import ModelFacts
from tests.conftest import SMALL, assert_all_ok, assert_losses_agree, cli, environment
from tests.unit.test_inputs import JSON_VALUES

FACTS = ModelFacts(name="x", parameters=10**6, trainable_parameters=10**6, block_parameters=10**5, hidden_size=100)
ZERO3 = {
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_max_live_parameters": 100000000,
        "offload_param": {"device": "cpu", "pin_memory": False},
        "offload_optimizer": {"device": "cpu"},
    },
}
FSDP = {
    "distributed_type": "FSDP",
    "num_processes": 4,
    "mixed_precision": "bf16",
    "fsdp_config": {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"},
}


def written(folder, content, name="config"):
    (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content, indent=1)).encode())
    return folder / name


def jobs_of(file, ranks=2, **settings):
    drafts = api.draft_cases(Entry("x", "", {"model": "x"}), settings, {}, file)
    return {draft.name: resolve(draft, FACTS, "cpu", draft.scenario.ranks or ranks) for draft in drafts}


def test_a_deepspeed_file_runs_as_written(tmp_path):
    [job] = jobs_of(written(tmp_path, ZERO3)).values()
    assert (job.backend, job.stage, job.offload, job.tuning, job.precision) == ("ds", 3, "all", "library", "bf16")
    config = deepspeed_export.to_config(job)
    # Nothing of `matched` is added, and "auto" is what transformers makes of it.
    assert config["zero_optimization"] == ZERO3["zero_optimization"] | {"reduce_bucket_size": 100**2}
    assert config["gradient_clipping"] == 1.0


def test_the_command_line_beats_the_file(tmp_path):
    config = ZERO3 | {"fp16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}
    [job] = jobs_of(written(tmp_path, config), stage=2, offload="none", precision="fp32", learning_rate=0.25).values()
    result = deepspeed_export.to_config(job)
    assert (job.stage, job.offload, job.precision) == (2, "none", "fp32")
    assert not {"offload_param", "offload_optimizer"} & set(result["zero_optimization"])
    assert (result["fp16"]["enabled"], result["optimizer"]["params"]["lr"]) == (False, 0.25)


def test_a_total_batch_decides_the_ranks_or_the_accumulation(tmp_path):
    sizes = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2}
    assert jobs_of(written(tmp_path, sizes | {"gradient_accumulation_steps": 4}))["config"].ranks == 3
    assert jobs_of(written(tmp_path, sizes), ranks=4)["config"].grad_accum == 3
    with pytest.raises(UserError, match="does not divide among 5 ranks"):
        jobs_of(written(tmp_path, sizes), ranks=5)


def test_a_files_paths_and_addresses_are_never_used(tmp_path):
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": "/their/disk"}, "stage": 3}
    config = {
        "zero_optimization": offload,
        "wandb": {"enabled": True},
        "tensorboard": {"output_path": "/their/logs"},
        "comet": {"api_key": "theirs"},
    }
    [job] = jobs_of(written(tmp_path, config)).values()
    assert job.offload == "nvme"
    assert "their" not in job.model_dump_json()
    assert (
        "10.0.0.9" not in jobs_of(written(tmp_path, FSDP | {"main_process_ip": "10.0.0.9"}))["config"].model_dump_json()
    )


@pytest.mark.parametrize(
    ("config", "key", "fate", "message"),
    [
        (
            {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "zero_optimization.offload_param.device",
            "inert",
            "does nothing below stage 3",
        ),
        (
            {"activation_checkpointing": {"partition_activations": True}},
            "activation_checkpointing.partition_activations",
            "inert",
            "does not turn checkpointing on",
        ),
        (
            {"zero_optimization": {"overlap_com": True}},
            "zero_optimization.overlap_com",
            "misspelt",
            "likely spelling is overlap_comm",
        ),
        (
            {"zero_optimisation": {"stage": 3}},
            "zero_optimisation.stage",
            "misspelt",
            "likely spelling is zero_optimization",
        ),
        (
            {"zero_optimization": {"stage": 3, "mics_shard_size": 4}},
            "zero_optimization.mics_shard_size",
            "removed",
            "cannot be run",
        ),
        ({"optimizer": {"type": "ZeroOneAdam"}}, "optimizer.type", "removed", "has no 'ZeroOneAdam'"),
        (
            {"zero_optimization": {"stage": 2, "cpu_offload": True}},
            "zero_optimization.cpu_offload",
            "applied",
            "offload=optimizer",
        ),
        (
            FSDP | {"fsdp_config": {"fsdp_sharding_strategy": 2}},
            "fsdp_config.fsdp_sharding_strategy",
            "applied",
            "no wrap policy",
        ),
        (
            FSDP | {"fsdp_config": {"fsdp_backward_prefetch_policy": "BACKWARD_PRE"}},
            "fsdp_config.fsdp_backward_prefetch_policy",
            "inert",
            "prefetches nothing",
        ),
        (
            FSDP | {"fsdp_config": {"fsdp_version": 2, "fsdp_sharding_strategy": "SHARD_GRAD_OP"}},
            "fsdp_config.fsdp_sharding_strategy",
            "inert",
            "stays fully sharded",
        ),
        (FSDP | {"num_processes": 1}, "num_processes", "applied", "nothing is sharded"),
        (
            FSDP | {"parallelism_config": {"parallelism_config_cp_size": 2}},
            "parallelism_config.parallelism_config_cp_size",
            "no equivalent",
            "cannot be run",
        ),
    ],
)
def test_inspect_names_each_trap(tmp_path, config, key, fate, message):
    account = importer.read(written(tmp_path, config))
    assert account.keys[key][0] == fate
    assert message in " ".join(inspection.render(account, "table").split())


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"cpu"', '"CPU"').replace('"auto"', '"Auto"').replace("false", '"False"'),
        lambda text: "// a comment\n" + text.replace("100000000", "1e8").replace("\n }", ",\n }"),
        lambda text: repr(json.loads(text)).replace("{", "{\n"),
        lambda text: yaml.safe_dump(json.loads(text)).replace("100000000", "1e8").replace("false", "no"),
    ],
)
def test_a_config_as_people_save_it_means_the_same(tmp_path, save):
    assert jobs_of(written(tmp_path, save(json.dumps(ZERO3, indent=1)))) == jobs_of(written(tmp_path, ZERO3))


def test_unquoted_no_and_other_letter_case(tmp_path):
    text = "distributed_type: fsdp\nmixed_precision: no\nfsdp_config:\n"
    text += "  fsdp_auto_wrap_policy: size_based_wrap\n  fsdp_min_num_params: 1e8\n"
    settings = importer.read(written(tmp_path, text)).settings
    assert (settings["precision"], settings["wrap"]) == ("fp32", 10**8)


def test_a_deepspeed_file_is_found_from_either_folder_or_the_paths_are_listed(tmp_path):
    (tmp_path / "conf").mkdir()
    launcher = written(
        tmp_path / "conf", {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "ds.json"}}
    )
    missing = cli("inspect", launcher, cwd=tmp_path)
    assert missing.returncode == 2
    assert f"tried {tmp_path / 'ds.json'} and {tmp_path / 'conf/ds.json'}" in missing.stderr
    for folder in (tmp_path, tmp_path / "conf"):
        target = written(folder, ZERO3, "ds.json")
        assert json.loads(cli("inspect", launcher, "--format=json", cwd=tmp_path).stdout)["settings"]["stage"] == 3
        target.unlink()


KEYS = [
    *(
        f"zero_optimization.{key}"
        for key in ("stage", "offload_param", "offload_optimizer.device", "cpu_offload", "reduce_bucket_size")
    ),
    *(
        f"fsdp_config.fsdp_{key}"
        for key in (
            "version",
            "sharding_strategy",
            "reshard_after_forward",
            "min_num_params",
            "auto_wrap_policy",
            "transformer_layer_cls_to_wrap",
            "backward_prefetch",
        )
    ),
    *(f"deepspeed_config.{key}" for key in ("zero_stage", "deepspeed_config_file", "offload_param_device")),
    *(
        "bf16",
        "fp16.enabled",
        "bfloat16.enabled",
        "optimizer",
        "optimizer.type",
        "optimizer.params.lr",
        "scheduler.type",
        "train_batch_size",
        "gradient_accumulation_steps",
    ),
    *(
        "distributed_type",
        "num_processes",
        "num_machines",
        "mixed_precision",
        "fsdp_config",
        "parallelism_config.parallelism_config_dp_shard_size",
    ),
]


def test_any_config_is_accounted_for_or_refused_cleanly(tmp_path):
    @given(
        st.sampled_from([ZERO3, FSDP, {"distributed_type": "DEEPSPEED"}]),
        st.dictionaries(st.sampled_from(KEYS), JSON_VALUES | st.integers(0, 5), max_size=3),
    )
    def read(config, changes):
        for key, value in changes.items():
            config = merge(config, nest(key, value))
        with contextlib.suppress(UserError):
            file = written(tmp_path, config)
            assert json.loads(inspection.render(importer.read(file), "json"))["keys"]
            assert jobs_of(file, backends=["ds", "fsdp2"])

    read()


def test_export_leaves_out_failed_cases_and_overwrites_nothing(cpu, tmp_path):
    result = cpu(model=SMALL, backends=["fsdp2"], vary={"stage": [1, 3]})
    cases, remarks = export.select(result.record, None)
    assert remarks == ["fsdp2 stage=1 ended unsupported, and is left out."]
    with pytest.raises(UserError, match="no config describes it"):
        export.select(result.record, "fsdp2 stage=1")
    (tmp_path / "ds_config.json").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        export.write_cases(cases, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_export_then_import_returns_the_same_settings(tmp_path):
    choices = {
        "backends": [["ds"], ["fsdp"], ["fsdp2"], ["ddp"]],
        "ranks": [2, 8, 16],
        "stage": [0, 1, 2, 3],
        "offload": ["none", "none", "optimizer", "all"],
        "precision": ["fp32", "bf16", "fp16"],
        "wrap": ["block", "root", 10**8],
        "shard_group": ["all", "all", "node"],
        "activation_checkpointing": [False, True],
        "batch_size": [1, 4],
        "grad_accum": [1, 3],
        "grad_clip": [None, 0.5],
        "init": ["deferred", "rank0"],
        "optimizer_kernel": ["fused", "fused", "deepspeed"],
        "tuning": ["matched", "library"],
    }

    @given(st.fixed_dictionaries({key: st.sampled_from(values) for key, values in choices.items()}))
    def round_trip(settings):
        [draft] = expansion.expand({"model": "x"}, settings, {})
        job = resolve(draft, FACTS, "predicted", settings["ranks"])
        assume(not why_unsupported(job))
        for name, content in export.files_of(job).items():
            (tmp_path / name).write_text(content)
        [draft] = api.draft_cases(Entry("x", "", {"model": "x"}), {}, {}, tmp_path / "accelerate.yaml")
        back = resolve(draft, FACTS, "predicted", draft.scenario.ranks)
        own = {"ds": ["stage", "offload", "batch_size", "grad_accum", "grad_clip", "optimizer_kernel"], "ddp": []}
        keys = [
            "backend",
            "ranks",
            "nodes",
            "precision",
            *own.get(job.backend, ["stage", "offload", "wrap", "activation_checkpointing", "init"]),
        ]
        assert {key: getattr(back, key) for key in keys} == {key: getattr(job, key) for key in keys}
        if job.backend == "ds":
            assert deepspeed_export.to_config(back) == deepspeed_export.to_config(job)
        elif job.backend != "ddp" and job.stage:
            assert (back.replicas, back.fsdp) == (job.replicas, job.fsdp)
        [draft] = expansion.expand(yaml.safe_load((tmp_path / "scenario.yaml").read_text()), {}, {})
        assert resolve(draft, FACTS, "predicted", draft.scenario.ranks) == job

    round_trip()


def test_a_file_and_its_equivalents_run_and_agree(cpu, tmp_path):
    file = written(tmp_path, ZERO3, "ds.json")
    result = cpu(model=SMALL, config=file, backends=["fsdp2"], precision="fp32")
    assert [row["case"] for row in result.rows()] == ["ds.json", "fsdp2 like ds.json"]
    assert_losses_agree(result)
    assert "No equivalent of reduce_bucket_size" in " ".join(repr(result).split())
    assert metrics.effective(result.record.cases[0])["max_live_parameters"] == 10**8


def test_a_files_own_optimizer_and_schedule_are_used(cpu, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
    scheduler = {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    }
    file = written(
        tmp_path,
        {
            "zero_optimization": {"stage": 1, "reduce_bucket_size": "auto"},
            "optimizer": optimizer,
            "scheduler": scheduler,
        },
    )
    result = cpu(model=SMALL, config=file, precision="fp32", vary={"driver": ["native", "accelerate", "trainer"]})
    assert_losses_agree(result)
    assert {metrics.effective(case)["scheduler"] for case in result.record.cases} == {"WarmupDecayLR"}


def test_a_wrap_class_that_the_model_lacks_is_refused(cpu, tmp_path):
    config = merge(FSDP, {"fsdp_config": {"fsdp_transformer_layer_cls_to_wrap": "OtherLayer"}})
    with pytest.raises(UserError, match="no OtherLayer to wrap"):
        cpu(config=written(tmp_path, config))


@pytest.mark.slow
@pytest.mark.skipif(
    not (Path("/usr/include/libaio.h").exists() and shutil.which("c++")), reason="needs libaio-dev and c++"
)
def test_nvme_offload_trains_in_the_users_folder_and_cleans_up(cpu, tmp_path):
    with pytest.raises(UserError, match="nvme_path"):
        cpu(model=SMALL, backends=["ds"], offload="nvme")
    small_buffers = {"zero_optimization": {"offload_param": {"buffer_size": 10**6, "max_in_cpu": 0}}}
    options = {"nvme_path": str(tmp_path), "deepspeed": small_buffers, "precision": "fp32", "steps": 1}
    result = cpu(backends=["ds"], vary={"offload": ["none", "nvme"]}, **options)
    assert_losses_agree(result)
    assert metrics.effective(result.record.cases[1])["offload"] == "nvme"
    assert not list(tmp_path.iterdir())


TRAINER_SCRIPT = """
import sys, torch, transformers

# Only so that the test compiles nothing.
import deepspeed.comm.torch
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

[arguments] = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=64)
rows = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 32
trainer = transformers.Trainer(transformers.AutoModelForCausalLM.from_config(config), arguments, train_dataset=rows)
trainer.train()
engine = trainer.model_wrapped
print("trained", trainer.state.global_step, engine.zero_optimization_stage(), engine.zero_reduce_bucket_size())
"""


def test_an_exported_config_trains_a_plain_trainer_script(cpu, tmp_path):
    result = cpu(model=SMALL, backends=["ds"], precision="fp32", grad_accum=2, ranks=1)
    assert_all_ok(result)
    assert cli("export", result.path, "--out", "my setup", cwd=tmp_path).stdout == "sh 'my setup/launch.sh' train.py\n"
    (tmp_path / "train.py").write_text(TRAINER_SCRIPT)
    variables = environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", GLOO_SOCKET_IFNAME="lo"
    )
    launch = ["sh", "my setup/launch.sh", "train.py", "--max_steps=2", "--save_strategy=no", "--output_dir=out"]
    done = subprocess.run(launch, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert f"trained 2 3 {64**2}" in done.stdout, done.stderr[-3000:]
