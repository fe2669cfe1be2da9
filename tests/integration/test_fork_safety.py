"""A child cannot use CUDA if its parent has touched the driver."""

import subprocess
import sys

from tests.conftest import environment

SPY = """
import importlib, sys, torch

def touched(*_):
    sys.exit("the CUDA driver was touched")

torch.cuda._lazy_init = touched
if torch.version.cuda:
    torch._C._cuda_getDeviceCount = torch._C._cuda_init = touched
else:
    torch.cuda.is_available = torch.cuda.device_count = touched

from shardbench.launcher import fork_server, launch
from shardbench.planning import catalog, expansion
from shardbench.planning.resolve import resolve
from shardbench.schema.job import ModelFacts

class Launcher:
    def prepare(self, modules, variables):
        for module in [*fork_server._PRELOADED, *modules]:
            importlib.import_module(module)

facts = ModelFacts(name="x", parameters=1, trainable_parameters=1, block_parameters=1, hidden_size=1)
settings = {"backends": "ds,fairscale,fsdp,fsdp2,ddp", "lora": {}}
drafts = expansion.expand(catalog.find("tiny"), settings, {"driver": ["native", "trainer"]})
jobs = [resolve(draft, facts, "gpu", 2) for draft in drafts]
launch.preload(Launcher(), "gpu", jobs, ["transformers.models.llama.modeling_llama"])
assert "fairscale" in sys.modules and not {"deepspeed", "bitsandbytes"} & set(sys.modules)
"""


def test_what_the_fork_server_preloads_leaves_the_driver_alone():
    done = subprocess.run([sys.executable, "-c", SPY], capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
