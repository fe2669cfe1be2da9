"""`fit`, on real predictions."""

import shardbench
from shardbench.commands.fit import command, search
from shardbench.launcher import preflight
from shardbench.launcher.progress import Display
from shardbench.planning import expansion
from shardbench.planning.catalog import find
from shardbench.units import GIB, MIB

MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 16}
WORK = {"model": MODEL, "seq_len": 2048, "batch_size": 4, "ranks": 4}


def fit(predict, limit, **options):
    predict.plant(None)
    return shardbench.fit(
        "tiny", limit, server=predict.server, out=predict.defaults["out"], quiet=True, **WORK | options
    )


def test_the_search_finds_what_trying_everything_finds_in_a_quarter_of_the_runs(predict, tmp_path):
    predict.plant(None)
    entry, quiet = find("tiny"), Display(quiet=True)
    [start] = expansion.expand(entry.settings, WORK | {"backends": ["fsdp"]}, {})
    [job] = preflight.jobs(predict.server, [start], "predicted", 3700 * MIB, tmp_path, quiet)
    explorer, space = command.Explorer(predict.server, entry, start, job, quiet), search.space(job, "fsdp")
    known = search.Knowledge(job, 64 * GIB)
    [[found]] = explorer.drive(known, [search.cheapest(known, space)])
    assert 1 < len(known.tried) <= len(space) / 4
    everything = explorer.run([explorer.variant(candidate) for candidate in space]).cases
    assert found == next(candidate for candidate, case in zip(space, everything, strict=True) if known.fits(case))
    assert found != space[0]


def test_the_winner_keeps_the_maths_and_fits_again_from_its_files(predict):
    answer = fit(predict, "4GiB", backends=["fsdp", "fsdp2"])
    assert "does not fit" in answer.conclusion()
    assert "The order is not timed" in " ".join(repr(answer).split())
    for row in answer.rows():
        assert row["settings"]["batch_size"] * row["settings"]["grad_accum"] == 4
        assert row["headroom_bytes"] > 0
    [best, _] = answer.rows()
    [again] = predict(answer.result.path / "winner/scenario.yaml").rows()
    assert (again["backend"], again["fit"], again["peak_allocated_bytes"]) == (
        best["backend"],
        "fits",
        best["peak_allocated_bytes"],
    )
    sizes = [best["largest_batch"], best["largest_batch"] + 1]
    edge = predict(answer.result.path / "winner/scenario.yaml", grad_accum=1, vary={"batch_size": sizes})
    assert [row["fit"] == "fits" for row in edge.rows()] == [True, False]


def test_offload_is_recommended_only_if_the_host_can_hold_it(predict):
    tight = {
        "backends": ["fsdp2"],
        "seq_len": 64,
        "batch_size": 1,
        "ranks": 2,
        "model": MODEL | {"num_hidden_layers": 6},
    }
    assert fit(predict, "3GiB", host_memory="64GiB", **tight).rows()[0]["settings"]["offload"] == "all"
    answer = fit(predict, "3GiB", host_memory="6GiB", **tight)
    assert answer.rows() == []
    assert "It would fit on" in repr(answer)
