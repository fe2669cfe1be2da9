"""A stored result is data: it runs no code unasked, holds no secrets, and has one writer."""

import json

import pytest
import yaml

import shardbench
from shardbench import UserError
from shardbench.commands import export
from shardbench.launcher.runner import new_case
from shardbench.redact import redact, secrets_in
from shardbench.schema import store
from tests.planning import drafts_of, job_of


def unfinished(recorded, folder, **job_keys):
    data = recorded.record.model_dump(mode="json") | {"finished": False}
    data["cases"][0]["job"] |= job_keys
    (folder / "result.json").write_text(json.dumps(data))
    return folder


@pytest.mark.parametrize(
    "job_keys",
    [
        {"model": "mine.py:build"},
        {"model": "package.module:build"},
        {"model": "owner/name", "trust_remote_code": True},
        {"model": {"model_type": "llama", "_attn_implementation": "owner/kernel"}},
        {"deepspeed": {"tensorboard": {"enabled": True, "output_path": "elsewhere"}}},
    ],
)
def test_resume_runs_no_code_without_trust(recorded, tmp_path, job_keys):
    with pytest.raises(UserError, match="--trust-code"):
        shardbench.resume(unfinished(recorded, tmp_path, **job_keys))


@pytest.mark.parametrize("function", ["os:system", "os.path:exists", "subprocess:run", "builtins:exec"])
def test_a_model_function_is_never_from_the_standard_library(recorded, tmp_path, function):
    with pytest.raises(UserError, match="standard library"):
        drafts_of(model=function)
    with pytest.raises(UserError, match="standard library"):
        shardbench.resume(unfinished(recorded, tmp_path, model=function), trust_code=True)


def test_only_one_process_writes_a_result(recorded, tmp_path):
    with store.locked(unfinished(recorded, tmp_path)), pytest.raises(UserError, match="Another shardbench process"):
        shardbench.resume(tmp_path)


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_resume_refuses_a_timeout_that_would_fail_every_launch(recorded, tmp_path, timeout):
    before = (unfinished(recorded, tmp_path) / "result.json").read_bytes()
    with pytest.raises(UserError, match="timeout cannot be"):
        shardbench.resume(tmp_path, timeout=timeout)
    assert (tmp_path / "result.json").read_bytes() == before


@pytest.mark.parametrize("job_keys", [{"ranks": 0}, {"backend": "other"}, {"stage": 7}])
def test_a_damaged_job_is_refused_cleanly(recorded, tmp_path, job_keys):
    run = store.load(unfinished(recorded, tmp_path, **job_keys))
    with pytest.raises(UserError, match="cannot be used"):
        export.write_cases(run.cases[:1], tmp_path / "out")


def test_only_secrets_are_redacted():
    plain = {"pad_token": "<pad>", "eos_token": "END", "new_token": "<|x|>", "max_tokens": "8", "token_pooling": "mean"}
    secret = {"token": "a", "hf_token": "b", "apiKey": "c", "api_key": 1234, "password": "e", "credentials": {"a": "f"}}
    plain |= {"think_token": "think", "prompt_token": "###", "secret_dim": 64, "num_access_keys": 4, "text_key": "body"}
    secret |= dict.fromkeys(
        ["wandb_key", "Authorization", "passphrase", "accesstoken", "our_key", "our_token"], "x9f3k2m8q"
    )
    assert redact("https://host/a?token=abc&page=2") == "https://host/a?token=[redacted]&page=2"
    assert redact(plain | secret) == plain | dict.fromkeys(secret, "[redacted]")


def test_a_secret_setting_is_removed_from_text_too():
    secrets = secrets_in({"model_args": {"api_key": "sk-0123456789", "name": "my-long-name"}})
    assert redact("my-long-name: bad key sk-0123456789", secrets) == "my-long-name: bad key [redacted]"


def test_a_redacted_value_is_never_used_again(recorded, tmp_path):
    with pytest.raises(UserError, match=r"does not hold model_args\.api_key"):
        shardbench.resume(unfinished(recorded, tmp_path, model_args={"api_key": "[redacted]"}), trust_code=True)
    case = new_case("ddp", job_of(backends="ddp", model_args={"api_key": "sk-0123456789", "width": 8}))
    written = export.write_cases([case], tmp_path / "out")
    assert yaml.safe_load((tmp_path / "out/scenario.yaml").read_text())["model_args"] == {"width": 8}
    assert "--set model_args.api_key=VALUE" in written.remarks[0]
    with pytest.raises(UserError, match="placeholder"):
        drafts_of(model_args={"pad_token": "[redacted]"})


@pytest.mark.parametrize(
    "vary",
    [
        {"model_args.api_key": ["AAA", "BBB"]},
        {"model_args": [{"password": "AAA"}, {"password": "BBB"}]},
        {"model_args.source": ["https://me:AAA@host/a", "https://me:BBB@host/a"]},
    ],
)
def test_varied_secrets_stay_out_of_names_and_columns(vary):
    drafts = drafts_of(backends="ddp", vary=vary)
    assert len({draft.name for draft in drafts}) == 2
    shown = json.dumps([[draft.name, draft.varied] for draft in drafts])
    assert "AAA" not in shown
    assert "BBB" not in shown
