"""What users give to `load`, and how a checkpoint finds its run's folder."""

import json
import shutil
import zipfile
import zlib
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Counter, assert_same, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.cli import main
from hotloop.errors import CheckpointError, SettingError
from hotloop.io import archive
from hotloop.io.archive import Archive, write_archive
from hotloop.io.run_folder import run_dir_of

OPTIONS = {"tensorboard": False, "capture": False}


def run_in(folder, **options):
    defaults = {"total_steps": 96, "num_envs": 4, "log_every": 16, "checkpoint_every": 32}
    return trainer("hotloop/CartPole-v1", small_ppo(rollout_steps=4), run_dir=folder, **OPTIONS | defaults | options)


def load(path, **options):
    return hl.Trainer.load(path, device="cpu", progress=False, **OPTIONS | options)


def steps_in(folder):
    return hl.load_metrics(folder)["steps"].tolist()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with run_in(folder := tmp_path_factory.mktemp("original")) as run:
        run.train(48)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """A copy of a run that has saved at step 32, and logged up to 48."""
    return shutil.copytree(original, tmp_path / "run")


def without_an_id(folder):
    """As format 1 left it."""
    file = folder / "checkpoint/hotloop.json"
    manifest = json.loads(file.read_text())
    header = {key: manifest.pop(key) for key in ("format", "version", "crc32")}
    del manifest["trainer"]["folder"]["id"]
    file.write_text(
        json.dumps(header | manifest | {"crc32": zlib.crc32(json.dumps(manifest, sort_keys=True).encode())})
    )
    (folder / ".run-id").unlink()


EDITS = {
    "none": (lambda text: text.encode(), [16, 32]),
    "CRLF": (lambda text: text.replace("\n", "\r\n").encode(), [16, 32]),
    "BOM": (lambda text: text.encode("utf-8-sig"), [16, 32]),
    "UTF-16": (lambda text: text.encode("utf-16"), [16, 32]),
    "compact": (lambda text: text.replace(" ", "").strip().encode(), [16, 32]),
    "a note": (lambda text: f"# first try\n{text}".encode(), [16, 32]),
    "a row removed": (lambda text: text.partition("\n")[2].encode(), [32]),
    "cut short": (lambda text: text[: text.index("\n") + 9].encode(), [16]),
    "emptied": (lambda text: b"", []),
    "deleted": (None, []),
}


@pytest.mark.parametrize("has_id", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_a_run_goes_on_in_its_folder_whatever_became_of_its_log(folder, edit, has_id):
    (change, kept), log = EDITS[edit], folder / "metrics.jsonl"
    edited = change and change(log.read_text())
    log.write_bytes(edited) if change else log.unlink()
    if not has_id:
        without_an_id(folder)
    load(folder / "checkpoint").train(32)
    assert steps_in(folder) == [*kept, 48, 64]
    assert Archive(folder).manifest["trainer"]["online"]["done"] == 64 and not (folder / "checkpoint.1").exists()
    assert not edited or (folder / "metrics.1.jsonl").read_bytes() == edited


def test_the_log_may_be_edited_while_the_run_goes_on(tmp_path):
    run, log = run_in(tmp_path), tmp_path / "metrics.jsonl"
    run.train(32)
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n").strip())
    run.train(16)
    assert steps_in(tmp_path) == [16, 32, 48] and steps_in(tmp_path / "metrics.1.jsonl") == [16, 32]


@pytest.mark.parametrize("has_id", [True, False])
def test_a_checkpoint_knows_its_own_folder_and_no_other(folder, tmp_path, has_id):
    if not has_id:
        without_an_id(folder)
    moved = folder.rename(tmp_path / "moved")
    assert run_dir_of(Archive(moved)) == moved
    assert run_dir_of(Archive(shutil.copytree(moved / "checkpoint", tmp_path / "checkpoint"))) is None
    run_in(moved, seed=1).train(16)
    assert run_dir_of(Archive(moved / "checkpoint")) is None


def test_a_runs_folder_opens_as_its_checkpoint_or_else_its_best_policy(folder):
    run = load(folder)
    assert run.steps == 32
    expected = hl.load_policy(folder / "checkpoint", device="cpu").controller.state_dict()
    run.train(32), run.policy.save(folder / "best")
    shutil.rmtree(folder / "checkpoint")
    best = hl.load_policy(folder, device="cpu").controller.state_dict()
    assert_same(best, run.policy.controller.state_dict())
    assert any(not torch.equal(best[name], x) for name, x in expected.items())


def zip_of(path, *names):
    with zipfile.ZipFile(path, "w") as packed:
        for name in names:
            packed.writestr(name, "")
    return path


def changed(folder, pattern, change):
    change(min((folder / "checkpoint").glob(pattern)))
    return folder


def seeds(folder):
    for seed in (0, 1):
        shutil.copytree(folder, folder.with_name("seeds") / f"seed-{seed}")
    return folder.with_name("seeds")


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 100\n"
MISTAKES = {
    "zip": (lambda run: shutil.make_archive(run, "zip", run), "zip file. Unpack it"),
    "tar": (lambda run: shutil.make_archive(run, "gztar", run), "tar file. Unpack it"),
    "lfs": (lambda run: changed(run, "rank0*", lambda file: file.write_text(POINTER)), "git lfs pull"),
    "all lfs": (lambda run: changed(run, "*.json", lambda file: file.write_text(POINTER)), "git lfs pull"),
    "manifest": (lambda run: run / "checkpoint/hotloop.json", "Give their folder, .*checkpoint"),
    "tensors": (lambda run: min(run.glob("checkpoint/policy*")), "Give their folder"),
    "seeds": (seeds, "2 runs of several seeds. Give one of them, such as .*seed-0"),
    "above": (lambda run: run.parent, "Give one of them, such as .*run"),
    "sb3": (lambda run: zip_of(run / "ppo.zip", "data", "policy.pth"), "Stable-Baselines3"),
    "torch": (lambda run: torch.save({}, run / "weights") or run / "weights", "another library's weights"),
    "no manifest": (lambda run: changed(run, "*.json", Path.unlink), "half copied"),
    "no tensors": (lambda run: changed(run, "policy*", Path.unlink), "missing. If it is half copied"),
    "short": (lambda run: changed(run, "policy*", lambda file: file.write_bytes(b"\x08")), "half copied"),
    "unsaved": (lambda run: shutil.rmtree(run / "checkpoint") or run, "saved nothing yet"),
    "link": (lambda run: (run / "link").symlink_to(run / "gone") or run / "link", "link to .*gone"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_is_not_a_checkpoint_is_named_with_the_remedy(folder, mistake):
    make, message = MISTAKES[mistake]
    path = make(folder)
    for open_it in (load, hl.load_policy):
        with pytest.raises(CheckpointError, match=message):
            open_it(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir(), work.mkdir(), monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(home)), monkeypatch.setenv("USERPROFILE", str(home))
    run = run_in("~/run")
    run.train(16), run.save("~/saved"), run.policy.save(Path("~/policy"))
    load("~/saved").train(16)
    assert steps_in("~/run") == [16, 32] and hl.load_policy("~/policy").act([0.0] * 4) in (0, 1)
    with pytest.raises(CheckpointError, match="would destroy"):
        run.policy.save("~/saved")

    (home / "job.toml").write_text('algorithm = "dqn"\nenv = "hotloop/CartPole-v1"\nsteps = 8\nrun_dir = "~/job"')
    quick = ["--episodes=0", "--no-tensorboard", "--no-capture", "--device=cpu"]
    assert main(["train", "--config=~/job.toml", "--capacity=20", *quick]) == 0
    assert main(["train", "--resume", "--run-dir=~/job", "--steps=16"]) == 0
    assert main(["eval", "~/job", "--episodes=1", "--device=cpu"]) == 0
    assert steps_in(home / "job") == [8, 16] and not list(work.iterdir())


@pytest.mark.parametrize("path", ["s3://bucket/run", Path("gs://bucket/run"), None, "a\0b"])
def test_what_is_not_a_path_is_refused(path):
    for use in (hl.load_policy, hl.load_metrics, lambda path: write_archive(path, {}, {})):
        with pytest.raises(SettingError, match=r"is a URL|not a path"):
            use(path)


class Maps(Counter):
    maps = np.zeros((8, 1024, 1024), np.float32)

    def state_dict(self):
        return {"maps": list(self.maps)}

    def load_state_dict(self, state):
        Maps.loaded = state["maps"]


def test_an_environments_empty_maps_load(tmp_path):
    trainer(Maps, small_dqn(), num_envs=1).save(tmp_path)
    hl.Trainer.load(tmp_path, Maps, device="cpu", progress=False)
    assert np.array_equal(vars(Maps).get("loaded"), Maps.maps)
    del Maps.loaded


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_type_is_either_read_back_or_refused_at_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "PART_BYTES", 64)
    refused = set()
    for dtype in {x for x in vars(torch).values() if isinstance(x, torch.dtype) and not str(x).startswith("torch.q")}:
        raw = torch.zeros(40, 16, dtype=torch.uint8)
        raw[[0, 17, 39]] = 1
        try:
            write_archive(tmp_path, {}, {"env0": {"x": raw.view(dtype)}})
        except CheckpointError as error:
            assert f"is a {dtype}" in str(error)
            refused.add(dtype)
        else:
            found = Archive(tmp_path).read("env0")["x"]
            assert found.dtype == dtype and torch.equal(found.view(torch.uint8), raw)
    assert torch.complex128 in refused and not refused & {torch.bfloat16, torch.float64, torch.bool, torch.uint8}


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MANIFEST_BYTES", 1000)
    write_archive(tmp_path, {"number": 1}, {})
    for content, entry, cause in (
        ({}, torch.eye(2).to_sparse(), "sparse"),
        ({}, {"count": 1}, "is a dict"),
        ({"rate": Fraction(1, 3)}, torch.ones(1), "JSON cannot hold"),
        ({"state": [0] * 1000}, torch.ones(1), "arrays, not lists"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            write_archive(tmp_path, content, {"rank0": {"entry": entry}})
    assert Archive(tmp_path).manifest["number"] == 1 and len(list(tmp_path.iterdir())) == 1
