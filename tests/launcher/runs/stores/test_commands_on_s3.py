"""Whole commands, with their runs in a real object store."""

import json
import uuid

import numpy as np
import pytest

import psenet
from psenet.commands import main
from tests.runs import TINY, column, manifest, train_here, weights

VALIDATION = "data.val={type: GeneratedText, length: 2}"
ANY_WORD = {"test_cfg.min_score": 0.0, "test_cfg.min_area": 0}
LOOP = """
import numpy as np, paddle, psenet, sys
paddle.seed(0)
model = paddle.nn.Linear(2, 1)
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
run = psenet.Run(dict(model=model, optimizer=optimizer), checkpoint=sys.argv[1], resume=True)
for epoch in run.epochs(int(sys.argv[2])):
    for batch in run.batches(list(np.ones((4, 2), "float32")), batch_size=2, num_workers=0):
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        run.log(loss=loss)
    with (run.folder / "own.txt").open("a") as file:
        print(epoch, file=file)
"""


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


def test_a_detector_is_trained_resumed_branched_and_used_at_an_address(s3, prefix, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = f"s3://runs/{prefix}"
    said = train_here(address, VALIDATION, stop_after=5)
    assert f"which is saved in {address}." in said
    train_here("branch", config=None, resume=address)
    said += train_here(None, config=None, resume=address)
    assert f"The run is in {address}." in said
    synced = s3.download(prefix, tmp_path / "synced")
    assert weights(synced) == weights("branch")
    assert column(synced, "loss") == column("branch", "loss")
    assert json.loads((synced / "inputs.json").read_text())["home_from_run"] is None
    assert len(list(synced.glob("generations/step-*"))) == 2
    assert psenet.train(resume=address, device="cpu").folder == address

    def command(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 0
        output = capsys.readouterr()
        assert "copies" not in output.out + output.err
        return output.out

    assert json.loads(command("status", address, "--json")) == json.loads(command("status", synced, "--json"))
    assert command("report", address).strip() == f"{address}/report.html"
    assert b"psenet report" in s3.read(prefix, "report.html")
    assert command("evaluate", address, "--json") == command("evaluate", synced, "--json")
    s3.client(prefix).delete("thresholds.json")
    command("evaluate", address, "--sweep", "--store")
    assert b"min_score" in s3.read(prefix, "thresholds.json")
    command("export", address, "export")
    s3.upload("export", f"{prefix}-export")
    page = np.full((64, 64, 3), 255, np.uint8)
    page[24:40, 8:56] = 0

    def scores(model):
        return [word.score for word in psenet.Detector(model, overrides=ANY_WORD)(page)]

    assert scores(address) == scores(synced)
    assert scores(f"{address}/checkpoint.pdparams") == scores(synced / "checkpoint.pdparams")
    assert scores(f"{address}-export") == scores("export")

    said += train_here(f"{address}-tuned", f"train_cfg.pretrain={address}", stop_after=1)
    tuned = s3.download(f"{prefix}-tuned", tmp_path / "tuned")
    assert manifest(tuned)["config"]["train_cfg"]["pretrain"] == address
    assert "copies" not in said
    for path in (*synced.rglob("*"), *tuned.rglob("*")):
        if path.is_file():
            assert not any(text.encode() in path.read_bytes() for text in (s3.KEY, s3.SECRET, "/copies/")), path


def test_an_own_loop_goes_on_from_plain_python_to_psenet_run(s3, prefix, python, tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    address = f"s3://runs/{prefix}"
    python("loop.py", address, 1).finish()
    said = python("-m", "psenet", "run", "--device", "cpu", "--checkpoint", address, "loop.py", "other", 3).finish()
    assert f"Resuming after step 2, in {address}." in said
    synced = s3.download(prefix, tmp_path / "synced")
    assert column(synced, "step") == [1, 2, 3, 4, 5, 6]
    assert (synced / "own.txt").read_text().split() == ["0", "1", "2"]
    assert {path.name for path in synced.glob("logs/*")} == {"supervisor.log", "supervisor.2.log", "rank0.log"}
    [left] = (tmp_path / "cache" / "psenet" / "copies").iterdir()
    assert {path.suffix for path in left.glob("*/**/*") if path.is_file()} == {".log"}


@pytest.mark.parametrize(
    ("address", "variables", "message"),
    [
        ("s3://nowhere/run", {}, "has no bucket nowhere"),
        ("s3://runs/a", {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "refuses the credentials (SignatureDoesNotMatch)"),
        ("s3://runs/a", {"AWS_ACCESS_KEY_ID": "a-wrong-secret"}, "refuses the credentials (InvalidAccessKeyId)"),
        ("s3://key:a-wrong-secret/x@runs/a", {}, "must not hold credentials"),
        ("s3://runs/a?X-Amz-Signature=a-wrong-secret", {}, "is no s3://BUCKET/PATH"),
        ("s3://runs/../a", {}, "is no s3://BUCKET/PATH"),
        ("gs://runs/a", {}, "use s3:// and set AWS_ENDPOINT_URL"),
    ],
)
def test_a_wrong_address_or_key_is_bad_input(s3, address, variables, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for arguments in (["train", TINY, "--checkpoint"], ["status"], ["report"], ["evaluate"]):
        assert main([*arguments, address]) == 2
        output = "".join(capsys.readouterr())
        assert message in output
        assert not any(secret in output for secret in ("a-wrong-secret", s3.SECRET, s3.KEY))


def test_an_address_with_no_run_is_named_as_it_was_given(s3, prefix, capsys):
    address = f"s3://runs/{prefix}"
    for arguments in (["train", "--resume"], ["status"], ["report"], ["evaluate"]):
        assert main([*arguments, address]) == 2
        assert address in capsys.readouterr().err
    assert not s3.keys(prefix)
