"""Whether DeepSpeed can compile its ops here, found out in about a second and not after a long failed build."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from deepspeed import git_version_info
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import builder as op_builder
from torch.utils import cpp_extension

from shardbench.errors import Unsupported
from shardbench.worker.patches.patch import patch

# torch's CUDA headers include these, and a runtime-only or pip install of CUDA lacks some of them.
_CUDA_HEADERS = ("cuda_runtime.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h")
_TORCH_OPTIMIZER = "use torch's optimizer with --set optimizer_kernel=fused, or torch_adam: true in a file's optimizer"


class OpUnavailable(Unsupported, RuntimeError):
    """It is also a RuntimeError, because that is what DeepSpeed catches where it can do without an op."""


def _first_error(output: str) -> str:
    """Find the compiler's own complaint among the command lines that ninja prints."""
    match = re.search(r"\berror: (.+)", output)
    return (match[1] if match else output.strip().rpartition("\n")[2])[:200].rstrip(".")


def _missing_header(compiler: str, file_name: str, headers: tuple[str, ...], folders: list[str]) -> str | None:
    """Run only the preprocessor, which looks for headers exactly where the real build would."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, file_name)
        source.write_text("".join(f"#include <{header}>\n" for header in headers))
        command = [compiler, "-M", *(f"-I{folder}" for folder in folders), str(source)]
        finished = subprocess.run(command, capture_output=True, text=True)
    return _first_error(finished.stderr) if finished.returncode else None


def _cuda_problem() -> str | None:
    install = f"install the full CUDA {torch.version.cuda} toolkit and point CUDA_HOME at it"
    try:
        op_builder.assert_no_cuda_mismatch()
    except op_builder.MissingCUDAException:
        return f"nvcc was not found; {install}"
    except op_builder.CUDAMismatchException:
        major, minor = op_builder.installed_cuda_version()
        return f"nvcc is from CUDA {major}.{minor}, unlike torch; {install}"
    nvcc = str(Path(cpp_extension.CUDA_HOME, "bin", "nvcc"))
    if error := _missing_header(nvcc, "probe.cu", _CUDA_HEADERS, cpp_extension.include_paths("cuda")):
        return f"the CUDA toolkit is incomplete ({error}); {install}"
    return None


def _problem(builder: Any) -> str | None:
    """What would stop this builder, and the next step, as one clause."""
    if git_version_info.installed_ops.get(builder.name):
        return None
    if not shutil.which("ninja"):
        return "ninja is not on PATH; activate the environment that has it, or run `pip install ninja`"
    compiler = shutil.which(os.environ.get("CXX", "c++").split()[-1])
    if not compiler:
        return "there is no C++ compiler; install g++"
    if error := _missing_header(compiler, "probe.cpp", ("Python.h",), [sysconfig.get_path("include", "posix_prefix")]):
        return f"Python's headers cannot be used ({error}); on Debian, install python3-dev"
    if isinstance(builder, op_builder.CUDAOpBuilder) and not builder.is_rocm_pytorch():
        return _cuda_problem()
    return None


def _refusal(builder: Any, problem: str) -> str:
    alternative = f", or {_TORCH_OPTIMIZER}" if "adam" in builder.name else ""
    return f"DeepSpeed cannot compile its {builder.name} op: {problem}{alternative}."


def why_adam_cannot_compile(offloaded: bool = False) -> str | None:
    """Why DeepSpeed's own Adam cannot be built, with the next step. Any config with an optimizer block needs it."""
    builder = get_accelerator().create_op_builder("CPUAdamBuilder" if offloaded else "FusedAdamBuilder")
    problem = _problem(builder)
    return _refusal(builder, problem) if problem else None


def explain_failed_builds() -> None:
    """Make any op that cannot be compiled end the case as unsupported, with the cause."""
    jit_load = op_builder.OpBuilder.jit_load

    def check_and_load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if problem := _problem(builder):
            raise OpUnavailable(_refusal(builder, problem))
        try:
            return jit_load(builder, *args, **kwargs)
        except (RuntimeError, OSError, ImportError) as error:
            problem = f"{_first_error(str(error))}; see the rank's log and `ds_report`"
            raise OpUnavailable(_refusal(builder, problem)) from error

    patch(op_builder.OpBuilder, "jit_load", check_and_load, "a failed build would be reported as a command line")
