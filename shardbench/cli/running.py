"""The commands that run models."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardbench.cli import completion, options
from shardbench.cli.options import FORMAT, Format
from shardbench.cli.output import notice

if TYPE_CHECKING:
    from shardbench.launcher.cluster.membership import Member
    from shardbench.result import Result


def _print_result(work: "Callable[[], Result]", form: Format) -> None:
    from shardbench.launcher.recording import Interrupted
    from shardbench.report import notes, summary
    from shardbench.report.table import printable
    from shardbench.result import load

    try:
        result = work()
        code = 0 if result.ok and result.record.finished else 1
    except Interrupted as interruption:
        result = load(interruption.folder)
        code = 130
    next_step = "" if result.record.finished else "; `shardbench resume` can finish it"
    notice(f"Saved in {result.path}{next_step}\n")
    print(summary.render([result.record], form))
    if form in (Format.csv, Format.json):
        # These formats have no place for what was assumed, and it must not go unsaid.
        for line in notes.of_cases(result.record.cases, lambda case: case.notes):
            notice(printable(line))
    raise typer.Exit(code)


def run(
    scenario: options.ScenarioOrScript,
    args: options.ScriptArguments = None,
    backends: options.Backends = None,
    ranks: options.Ranks = None,
    mode: Annotated[
        str,
        typer.Option(
            "--mode",
            metavar="MODE",
            autocompletion=completion.modes,
            help="gpu; emulated, where one GPU stands for many; cpu; predicted; or auto, which chooses one.",
        ),
    ] = "auto",
    settings: options.Settings = None,
    vary: options.Vary = None,
    config: options.Configs = None,
    repeats: options.Repeats = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    link: options.Link = None,
    network: options.Network = None,
    tokens: options.Tokens = None,
    price: options.Price = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    out: options.Out = Path("results"),
    form: Annotated[Format, FORMAT] = Format.table,
    timeout: options.Timeout = None,
) -> None:
    """Train a model for a few steps under each backend, check that they agree, and compare memory and step time.

    It uses this machine's GPUs. With none, it trains a small model on the CPU, and predicts a large one.
    """
    from shardbench.commands.run import run
    from shardbench.launcher.cluster import membership
    from shardbench.planning import flags

    keywords = flags.command_line_settings(
        settings or [], backends=backends, ranks=ranks, gpu=gpu, gpu_memory=gpu_memory, link=link, network=network,
        tokens=tokens, price=price, seq_len=seq_len, batch_size=batch_size,
    )  # fmt: skip
    keywords |= {"mode": mode, "vary": flags.parse_variations(vary or []), "config": config or []}
    keywords |= {"args": args or [], "repeats": repeats, "out": out, "timeout": timeout}
    if member := membership.this_member():
        _run_on_cluster(member, scenario, keywords, form)
    else:
        _print_result(lambda: run(scenario, **keywords), form)


def _run_on_cluster(member: "Member", scenario: str, keywords: dict[str, Any], form: Format) -> None:
    from shardbench.commands.run import run
    from shardbench.launcher.cluster.follower import Follower
    from shardbench.launcher.cluster.leader import ClusterLauncher
    from shardbench.launcher.cluster.membership import drop_torchruns_thread_limit
    from shardbench.launcher.fork_server import ForkServer

    drop_torchruns_thread_limit()
    if member.rank == 0:
        with contextlib.closing(ClusterLauncher(member, keywords["out"])) as launcher:
            _print_result(lambda: run(scenario, server=launcher, **keywords), form)
    else:
        with ForkServer() as server:
            Follower(member, keywords["out"], server).follow()


def predict(
    scenario: options.ScenarioOrScript,
    args: options.ScriptArguments = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    ranks: Annotated[
        int | None, typer.Option(metavar="N", help="The number of GPUs. Default: those here if several, or else 8.")
    ] = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    backends: options.Backends = None,
    settings: options.Settings = None,
    vary: options.Vary = None,
    config: options.Configs = None,
    tokens: options.Tokens = None,
    price: options.Price = None,
    link: options.Link = None,
    network: options.Network = None,
    out: options.Out = Path("results"),
    form: Annotated[Format, FORMAT] = Format.table,
    timeout: options.Timeout = None,
    # A prediction is the same each time. This is taken so that any command line of `run` works here.
    repeats: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Predict the GPU memory and step time of a training job under each backend. It needs no GPU and no weights.

    With --gpu or --gpu-memory, it says whether the job fits, and what to change if it does not. With neither, it
    gives the memory that the job needs, and times for an H100.
    """
    run(mode="predicted", **locals())


def resume(
    result: options.ResultPath,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the code that the result names, such as a model function.")
    ] = False,
    form: Annotated[Format, FORMAT] = Format.table,
    timeout: options.Timeout = None,
) -> None:
    """Finish an interrupted run, without repeating its finished launches."""
    from shardbench.commands.resume import resume

    _print_result(lambda: resume(result, trust_code=trust_code, timeout=timeout), form)


def fit(
    scenario: options.Scenario,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    link: options.Link = None,
    network: options.Network = None,
    tokens: options.Tokens = None,
    price: options.Price = None,
    seq_len: options.SeqLen = None,
    batch_size: options.BatchSize = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory of each node.")] = None,
    ranks: Annotated[str | None, typer.Option(metavar="N", help="The number of GPUs, or auto to search it.")] = None,
    ranks_per_node: Annotated[int | None, typer.Option(metavar="N", help="Default: up to 8.")] = None,
    backends: options.Backends = None,
    settings: options.Settings = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The setup to start from.")] = None,
    out: options.Out = Path("results"),
    form: Annotated[Format, FORMAT] = Format.table,
) -> None:
    """Find the fastest or cheapest setup that fits, with the same training maths, and write its config files.

    It searches backends, stages, offload, checkpointing and micro-batches, and needs --gpu or --gpu-memory. If you
    stop it with Ctrl-C, it gives the best setups so far.
    """
    from shardbench.commands.fit.command import fit
    from shardbench.commands.fit.stopped import FitInterrupted
    from shardbench.planning import flags

    keys = flags.command_line_settings(
        settings or [], backends=backends, ranks=ranks, ranks_per_node=ranks_per_node, gpu=gpu, gpu_memory=gpu_memory,
        link=link, network=network, tokens=tokens, price=price, seq_len=seq_len, batch_size=batch_size,
    )  # fmt: skip
    try:
        answer = fit(scenario, host_memory=host_memory, config=config, out=out, **keys)
        code = 0 if answer.setups else 1
    except FitInterrupted as interruption:
        answer = interruption.answer
        code = 130
    except KeyboardInterrupt:
        notice("fit was stopped before it had anything to show.")
        raise
    notice(f"Saved in {answer.result.path}\n")
    print(answer.render(form))
    if form in (Format.csv, Format.json):
        notice("\n".join([*answer.notes, answer.conclusion()]))
    raise typer.Exit(code)


def validate(
    scenario: options.Scenario = "validation",
    minutes: Annotated[
        float, typer.Option(min=0.1, max=10_000, help="Stop after this long, and keep what finished.")
    ] = 8.5,
    out: options.Out = Path("results"),
    form: Annotated[Format, FORMAT] = Format.table,
) -> None:
    """Predict each case, measure it emulated on one GPU, and print the prediction's error."""
    from shardbench.commands import validate

    predicted, measured = validate.predict_and_measure(scenario, minutes * 60, out)
    for result in (predicted, measured):
        if result:
            notice(f"Saved in {result.path}")
    print(validate.render(predicted.record if predicted else None, measured.record if measured else None, form))
    raise typer.Exit(0 if predicted and predicted.ok and measured and measured.ok else 1)


def doctor() -> None:
    """Check the GPUs, the libraries and the compilers, and say what each backend can do here."""
    from shardbench.commands import doctor

    report, is_healthy = doctor.examine()
    print(report)
    raise typer.Exit(0 if is_healthy else 1)
