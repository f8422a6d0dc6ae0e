"""No secret of the user's is stored or shown. Every secret here is made up."""

import json
from pathlib import Path

import pytest
import torch
from synthetic import Script
from toys import doing, eventually, fit, python, script

from lightning_prof import Capture, SimpleProfiler, load
from lightning_prof.masking import masked, masked_command, masked_source, shown_source
from lightning_prof.store import json_files
from lightning_prof.store.state import State

SECRET = "made4Up9Secret"
TOKEN = "hf_" + "MadeUp12" * 4


@pytest.mark.parametrize(
    "line",
    [
        'connect("postgresql://trainer:SECRET@db.invalid/runs")',
        'connect("redis://:p@ss/SECRET@db.invalid:6379")',
        'clone("https://SECRETSECRET@example.invalid/a.git")',
        'get("https://example.invalid/a?x=1&X-Amz-Signature=SECRET&y=2")',
        'get(url, headers={"Authorization": "Bearer SECRET"})',
        "get(url, headers={'X-Api-Key': 'SECRET'}, auth=('me', 'SECRET'))",
        'wandb.login(key="SECRET")',
        'login("SECRET")',
        'apiKey: str | None = r"SECRET"',
        'PASSWORD = """a \\" SECRET"""',
        'os.environ["AWS_SECRET_ACCESS_KEY"] = "SECRET"',
        'os.environ.get("HF_TOKEN", "SECRET")',
        'connect("host=db password=SECRET user=me")',
        'run(["upload", "--token", "SECRET"])',
        'os.system("upload --api-key SECRET now")',
        'assert token == "SECRET"  # the old password: SECRET',
        'os.environ["PGPASSWORD"] = "SECRET"',
        'ftp.login("bob", "SECRET")',
        'user, password = "bob", "SECRET"',
        'headers = {"Authorization": "Bearer " + "SECRET", "authorization": "Token SECRET"}',
        'given = os.environ.get("HF_TOKEN_WRITE") or "SECRET"',
        'add_argument("--api-key", type=str, default="SECRET")',
        'Client(api_key=SecretStr("SECRET"), auth=HTTPBasicAuth("bob", "SECRET"))',
        'os.system("curl -s -u bob:SECRET x; mysql -u bob -pSECRET; wandb login SECRET")',
        'post("https://hooks.slack.com/services/T0/B0/SECRET")',
        'Client("sk-proj-SECRETSECRET", "ghp_SECRETSECRET", "eyJhbGciOiJI.SECRET.SECRET")',
    ],
)
def test_a_secret_in_a_line_is_masked(line):
    shown = masked_source(line.replace("SECRET_ACCESS", "secret_ACCESS").replace("SECRET", SECRET))
    assert SECRET not in shown
    assert shown.startswith(line[:5]) and "***" in shown


@pytest.mark.parametrize(
    "line",
    [
        "rows.sort(key=lambda row: row.length)",
        'tokenizer = load("bert-base", pad_token="<pad>", token=token, max_tokens=5)',
        'attend(batch["query"], batch["key"], batch["value"], names=["key", "value"])',
        'get(f"https://{user}:{password}@example.invalid:8080/a?token={token}")',
        'open("https://example.invalid:8080/users/me@home")',
        'load(image_key="image", monitor_key="val_loss", sos_token="<sos>")',
        'load(token=token, name="efficientnet_b0", path="/runs/2024a1b2c3d4/last.ckpt", kind=ResNet50_Weights.DEFAULT)',
        "hf_model_with_a_very_long_name = sk_learn.fit(x)",
    ],
)
def test_other_lines_stay(line):
    assert masked_source(line) == line


def test_a_line_is_masked_before_it_is_cut():
    assert "Made" not in shown_source(f'post({"a" * 138}, "{TOKEN}")')


def test_messages(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    assert masked(f"401 for {SECRET}") == "401 for ***"
    assert masked("denied: password=abc, {'token': 'def'}") == "denied: password=***, {'token': '***'}"
    assert masked('{"env": "{\\"API_KEY\\": \\"abc\\"}", "a": 1}') == '{"env": "{\\"API_KEY\\": \\"***\\"}", "a": 1}'
    for message in ("Invalid API key: {}.", "Authorization: Token {}", "['wandb', 'login', '{}']", "password = {}"):
        assert "Other" not in masked(message.format("an0therMadeUpOther"))
    for message in ("KeyError: 'labels'", 'Missing key(s) in state_dict: "a.weight"', "unknown key: bias"):
        assert masked(message) == message


def test_commands():
    command = ["a.py", "--hf-token", "a b", "--password=c d", "db.pwd=e", "--lr", "1", "--use-auth", "--epochs", "2"]
    assert " ".join(masked_command(command)) == (
        "a.py --hf-token *** --password=*** db.pwd=*** --lr 1 --use-auth --epochs 2"
    )


def all_that_is_shared(folder="."):
    run = load(folder)
    stored = b"".join(each.read_bytes() for each in Path(run.path).rglob("*") if each.is_file())
    return stored.decode(errors="replace") + run.summary() + run.to_html() + json.dumps(run.to_dict())


def test_lines_ranges_hangs_errors_and_traces_hold_none():
    from lightning_prof import record

    def work(loop, index):
        if index == 1:
            torch.autograd._add_metadata_json("environment", json.dumps({"DB_PASSWORD": SECRET, "other": TOKEN}))
        with record(f"fetch ftp://me:{SECRET}@example.invalid"):
            (lambda password: index != 4 or eventually(lambda: load(".").lead.state.hang))(password="made4Up9Secret")
        if index == 5:
            raise ConnectionError(f"no answer from postgresql://me:{SECRET}@db.invalid")

    with pytest.raises(ConnectionError, match=SECRET):
        fit(SimpleProfiler(hang_after_s=1, captures=[Capture("torch", start=1, steps=1)]), doing(work))
    shared = all_that_is_shared()
    for remnant in ('password="***"', "ftp://me:***@", "postgresql://me:***@", '"DB_PASSWORD": "***"', "innermost"):
        assert remnant in shared
    assert SECRET not in shared and TOKEN not in shared
    (trace,) = Path().rglob("*.trace.json")
    assert json.loads(trace.read_text())["environment"] == {"DB_PASSWORD": "***", "other": "***"}


def test_a_run_of_an_earlier_release_is_masked_when_it_is_read():
    Script().train().save("run")
    (file,) = Path("run").rglob("state.json")
    state = json_files.decode(file.read_bytes(), State, "")
    state.status, state.error, state.is_masked = "failed", f"ValueError: bad {TOKEN}", False
    file.write_bytes(json_files.encode(state))
    assert load("run").to_dict()["error"] == "ValueError: bad ***"


def test_tune_repeats_no_secret_of_its_command_line():
    name = script("sys.exit(f'refused {sys.argv[2]}')")
    said = python("-m", "lightning_prof", "tune", name, "--token", SECRET, status=2).stderr
    assert "refused ***" in said and SECRET not in said
