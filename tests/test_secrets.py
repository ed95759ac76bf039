"""No report, log or checkpoint holds a password."""

import shutil
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import Config
from asyncrl.config.secrets import Redactor
from asyncrl.config.stored import to_yaml
from asyncrl.process.output import Output
from tests.harness import QUICK, env
from tests.test_cli import contents


@pytest.mark.slow
def test_only_the_owners_config_file_holds_a_secret_and_the_run_still_goes_on(cli, monkeypatch):
    monkeypatch.setenv("DSN", "host=db password=hunter2hunter")
    kwargs = "env.kwargs={dsn: '${env:DSN}', url: 'postgres://me:literal%21pw@db/prices', api_key: key-12345}"
    first = cli.run(env("Indiscreet", "keeping"), *QUICK, kwargs, "total_steps=32")
    run = cli.run("--resume", "total_steps=64")
    assert "refused: '<secret>', <secret>, <secret>" in first.stderr and "no longer count" not in run.stderr
    assert "connecting with <secret> postgres://me:<secret>@db" in (run.dir / "logs/worker-0.log").read_text()
    secrets = (b"hunter", b"literal", b"key-12345")
    holders = [path for path, data in contents(cli.folder).items() if any(secret in data for secret in secrets)]
    assert holders == [run.dir / "config.yaml"] and stat.S_IMODE(holders[0].stat().st_mode) == 0o600

    (cli.folder / "failed").unlink()
    assert "refused: '<secret>', <secret>, <secret>" in cli("reproduce", "run", code=1).stdout
    assert len(cli.json("eval", "run", "--best", "--episodes", 1)["returns"]) == 1
    shared = shutil.copy(run.dir / "checkpoints/best.ckpt", cli.folder)
    assert "env.kwargs.api_key: holds a secret" in cli("eval", shared, code=2).stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dsn", "host=db password='open sesame' user=me"),
        ("dsn", "Driver={SQL};PWD={open sesame};UID=me"),
        ("url", "https://host/feed?a=1&access_token=sesame"),
        ("url", "redis://:sesame@host"),
        ("url", "mysql://me:op@n:sesame@host/db"),
        ("headers", {"Authorization": "Bearer sesame"}),
        ("dbPassword", "sesame"),
        ("private_key", "-----BEGIN-----\nsesame\n-----END-----"),
    ],
)
def test_a_wrappers_secret_is_found_in_each_usual_form(key, value):
    config = Config(env={"id": "x", "wrappers": [{"id": "w", "kwargs": {key: value}}]})
    assert "sesame" not in to_yaml(config) + Redactor(config)(f"could not use {value!r}")
    assert "sesame" in to_yaml(config, with_secrets=True)


def test_ordinary_arguments_are_no_secrets():
    kwargs = {"max_tokens": 5, "eos_token": "</s>", "key": "price", "url": "http://host:80/a@b", "bypass": "all"}
    config = Config(env={"id": "x", "kwargs": kwargs})
    assert to_yaml(config) == to_yaml(config, with_secrets=True)


@given(st.lists(st.sampled_from(["abéabé", "ab", "é", " ", "\n"])), st.lists(st.integers(1, 9), min_size=1))
def test_output_is_masked_alike_however_it_is_split(pieces, sizes):
    redactor, text = Redactor(Config(env={"id": "x", "kwargs": {"password": "abéabé"}})), "".join(pieces)
    data, held, written = text.encode(), b"", []
    for size in sizes:
        ready, held = redactor.split(held + data[:size])
        data = data[size:]
        written.append(ready)
    masked = "".join(redactor(part.decode(errors="replace")) for part in (*written, held + data))
    assert masked.count("<secret>") == redactor(text).count("<secret>")


def test_the_tail_of_a_report_does_not_start_inside_a_secret():
    output = Output()
    output.add(b"opensesame" + b" x" * 997)
    assert output.tail() == " x" * 997
