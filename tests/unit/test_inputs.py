"""Scenarios and flags, as people really write them."""

import contextlib
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardbench import UserError, documents
from shardbench.planning import assumptions, catalog, expansion, flags
from shardbench.schema.scenario import Scenario
from shardbench.units import GIB, parse_bytes, parse_share
from tests.planning import job_for, jobs_of

CLEAN = """model: {model_type: llama, hidden_size: 64}
precision: bf16
backends: [ds, fsdp]
offload: none
wrap: 100000000
learning_rate: 0.0001
activation_checkpointing: true
"""
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=8,
)


def drafts_of(tmp_path, content, *assignments, vary=()):
    file = tmp_path / "scenario.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = flags.command_line_settings(assignments)
    return expansion.expand(catalog.find(str(file)), settings, flags.parse_variations(vary))


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("bf16", "BF16").replace("ds, fsdp", "DS, Fsdp").replace("none", "None").replace("llama", "Llama"),
        CLEAN.replace("100000000", "1e8").replace("0.0001", "1E-4"),
        CLEAN.replace("100000000", "'1e8'")
        .replace("true", "Yes")
        .replace("none", "no")
        .replace("[ds, fsdp]", "ds, fsdp"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t")[:-2] + ",\n}",
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, variant):
    assert [job_for(draft) for draft in drafts_of(tmp_path, variant)] == [
        job_for(draft) for draft in drafts_of(tmp_path, CLEAN)
    ]


ALIAS_BOMB = "a0: &a0 {k: x}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "seq_lenn: 8", "Unknown key 'seq_lenn'. Did you mean 'seq_len'"),
        (CLEAN.replace("fsdp", "fdsp"), "no backend 'fdsp'. Did you mean 'fsdp'"),
        (CLEAN + "stage: 4", "stage cannot be 4. Choose from: 0, 1, 2, 3"),
        (CLEAN + "batch_size: yes", "it must be a number"),
        (CLEAN + "repeats: 2", "Give it as --repeats"),
        ("model: gpt2\ndeepspeed: {zero_optimisation: {stage: 1}}", "Did you mean 'zero_optimization'"),
        (CLEAN + "steps: 0", "greater than or equal to 1"),
        (CLEAN + "precision: fp32", "'precision' is given twice"),
        (CLEAN + "grad_clip: .nan", "finite number"),
        (CLEAN + "description: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("seq_len: 8", "'model' is required"),
        ("model: [", "at line 1"),
        ("", "does not hold settings"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "#" * 300_000, "larger than 256 KiB"),
        ("a: " + "[" * 5000, "more than 20 levels"),
        ('{"a": ' * 5000, "more than 20 levels"),
        (ALIAS_BOMB, "aliases"),
        ("a: &a [*a]", "aliases"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        drafts_of(tmp_path, content)


def test_set_reaches_into_mappings_and_vary_multiplies(tmp_path):
    drafts = drafts_of(
        tmp_path, CLEAN, "model.vocab_size=99", "deepspeed.a.b=1e3", vary=["stage=2,3", "precision=FP32,bf16,fp32"]
    )
    assert [draft.name for draft in drafts[:3]] == [
        "ds stage=2 precision=fp32",
        "fsdp stage=2 precision=fp32",
        "ds stage=2 precision=bf16",
    ]
    assert len(drafts) == 8
    assert drafts[0].scenario.model == {"model_type": "llama", "hidden_size": 64, "vocab_size": 99}
    assert drafts[0].scenario.deepspeed == {"a": {"b": 1000}}


def test_named_cases_sit_between_the_scenario_and_the_command_line(tmp_path):
    content = (
        CLEAN + "cases:\n  one unit: {backends: [fairscale], wrap: root, seq_len: 8}\n  long: {seq_len: 64, stage: 2}\n"
    )
    drafts = {draft.name: draft.scenario for draft in drafts_of(tmp_path, content, "seq_len=16")}
    assert list(drafts) == ["one unit", "ds long", "fsdp long"]
    assert (drafts["one unit"].wrap, drafts["ds long"].stage, drafts["ds long"].seq_len) == ("root", 2, 16)
    assert [draft.name for draft in drafts_of(tmp_path, content, "backends=ddp")] == ["ddp long"]


@given(st.dictionaries(st.sampled_from([*Scenario.model_fields, "cases", "x"]), JSON_VALUES, max_size=4))
def test_any_settings_are_accepted_or_refused_cleanly(settings):
    with contextlib.suppress(UserError):
        for draft in expansion.expand(catalog.Entry("x", "", {"model": "x"} | settings), {}):
            assert isinstance(assumptions.notes_for(draft, job_for(draft)), list)


@given(st.text(alphabet="ab1e.-:[]{}\",'&*!#|>?%\\ \n\t", max_size=30), st.booleans())
def test_any_text_is_parsed_or_refused_cleanly(text, as_json):
    with contextlib.suppress(UserError):
        json.dumps(documents.parse(text, "text", as_json=as_json), allow_nan=False)


@given(JSON_VALUES)
def test_json_is_read_as_json_reads_it(value):
    assert documents.parse(json.dumps({"key": value}), "text", as_json=True) == {"key": value}


def test_every_built_in_scenario_is_valid_and_described():
    for name, description in catalog.descriptions().items():
        assert description
        assert expansion.expand(catalog.find(name), {})
    assert not any("ranks" in catalog.find(name).settings for name in ("tiny", "gpt2", "codegen-2b", "llama-3-8b"))


def test_a_local_scenario_beats_a_built_in_and_finds_its_model_beside_it(tmp_path, monkeypatch):
    (tmp_path / "scenarios/weights").mkdir(parents=True)
    (tmp_path / "scenarios/tiny.yml").write_text("model: weights")
    monkeypatch.chdir(tmp_path)
    assert catalog.find("tiny").settings == {"model": str(tmp_path / "scenarios/weights")}
    with pytest.raises(UserError, match="Did you mean 'codegen-2b'"):
        catalog.find("codegen2b")


def test_sizes_and_shares_need_their_units():
    assert (parse_bytes("40GiB"), parse_bytes("1.5 gb"), parse_share("2.5%")) == (40 * GIB, 1_500_000_000, 0.025)
    for parse, text in ((parse_bytes, "40"), (parse_bytes, "40G"), (parse_bytes, "0GiB"), (parse_share, "0.5")):
        with pytest.raises(UserError, match="such as"):
            parse(text)


def test_a_huge_range_to_vary_is_refused_without_being_written_out():
    with pytest.raises(UserError, match="more than 20,000 values"):
        jobs_of(vary={"seq_len": range(2, 10**30)})


def test_a_key_with_thousands_of_dots_is_refused(tmp_path):
    with pytest.raises(UserError, match="more than 20 levels"):
        drafts_of(tmp_path, CLEAN, "deepspeed" + ".a" * 3000 + "=1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"model_type": "llama", "num_hidden_layers": 10**9}}, "limit is 1,024 layers"),
        ({"model": {"model_type": "gpt2", "n_layer": "2e3"}}, "n_layer is .*limit is 1,024 layers"),
        ({"model": {"model_type": "llava", "vision_config": {"depth": 1025}}}, "depth is 1025"),
        ({"batch_size": 1024, "grad_accum": 1024}, "1,048,576 rows.*not the global batch"),
        ({"batch_size": 1024, "seq_len": 1 << 20}, "1,073,741,824 tokens"),
        ({"ranks": 20000}, "16384"),
        ({"model": {"model_type": "swin", "depths": [2, 2, 1000, 100]}}, "depths is .*limit is 1,024 layers"),
        ({"global_batch": 8_000_000, "ranks": 8}, "for one of 8 ranks, .*1,000,000 rows.*counts rows, not tokens"),
        ({"global_batch": 80_000, "ranks": 8, "batch_size": 1}, "grad_accum is 10,000, and the limit is 4,096"),
    ],
)
def test_a_size_past_a_limit_is_refused_in_planning(settings, message):
    with pytest.raises(UserError, match=message):
        jobs_of(**settings)


def test_sizes_at_the_limits_are_accepted():
    assert jobs_of(model={"model_type": "llama", "num_hidden_layers": 1024}, batch_size=8, seq_len=1 << 24)
