"""Jobs made without a fork server, for a model whose sizes are given."""

import json

from shardbench.planning import assumptions, expansion, modes
from shardbench.planning.catalog import Entry
from shardbench.planning.resolve import resolve
from shardbench.schema.job import ModelFacts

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


def drafts_of(file=None, scenario=None, vary=None, **command_line):
    entry = Entry("x", "", {"model": "x"} | (scenario or {}))
    return expansion.expand(entry, command_line, vary, [file] if file else [])


def job_for(draft, mode="predicted", facts=FACTS):
    return resolve(draft, facts, mode, modes.ranks_for(draft, mode, 0))


def jobs_of(file=None, scenario=None, mode="predicted", facts=FACTS, **command_line):
    return {draft.name: job_for(draft, mode, facts) for draft in drafts_of(file, scenario, **command_line)}


def job_of(*arguments, **keywords):
    [job] = jobs_of(*arguments, **keywords).values()
    return job


def notes_of(file=None, scenario=None, mode="predicted", facts=FACTS, **command_line):
    [draft] = drafts_of(file, scenario, **command_line)
    return " ".join(assumptions.notes_for(draft, job_for(draft, mode, facts)))
