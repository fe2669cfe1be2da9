"""The baseline: `tiny` as one would train it by hand. Usage: torchrun --nproc-per-node 2 plain_script.py BACKEND"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import yaml

backend = sys.argv[1]
scenario = yaml.safe_load((Path(__file__).parents[2] / "scenarios/tiny.yaml").read_text())
dist.init_process_group("gloo")
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(
    transformers.AutoConfig.for_model(**scenario["model"], use_cache=False)
)
blocks, adam = model.model.layers, {"lr": scenario["learning_rate"], "fused": True}

if backend == "ds":
    import deepspeed

    # Spared the half minute of compiling that a first run would cost.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    sizes = {
        "reduce_bucket_size": 65536,
        "stage3_prefetch_bucket_size": 58982,
        "stage3_param_persistence_threshold": 2560,
    }
    zero = sizes | {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 1606656}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "zero_optimization": zero}
    model = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), **adam), config=config)[0]
elif backend == "fairscale":
    from fairscale.nn import FullyShardedDataParallel

    from shardbench.worker.patches.cpu import install_for_fairscale

    install_for_fairscale(FullyShardedDataParallel)
    options = {"compute_device": torch.device("cpu"), "bucket_cap_mb": 0}
    for index, block in enumerate(blocks):
        blocks[index] = FullyShardedDataParallel(block, **options)
    model = FullyShardedDataParallel(model, **options)
elif backend == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy({type(blocks[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
elif backend == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for module in [*blocks, model]:
        fully_shard(module)
else:
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)

optimizer = None if backend == "ds" else torch.optim.AdamW(model.parameters(), **adam)
tokens, times = torch.randint(scenario["model"]["vocab_size"], (2, scenario["seq_len"])), []
for _ in range(3 + scenario["steps"]):
    dist.barrier()
    started = time.perf_counter()
    loss = model(input_ids=tokens, labels=tokens).loss
    if backend == "ds":
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    times.append(time.perf_counter() - started)
if dist.get_rank() == 0:
    print("step_seconds", sum(times[3:]) / len(times[3:]))
dist.destroy_process_group()
