"""`hotloop export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hotloop.cli.resuming import holds_run, holds_sweep, seed_folders
from hotloop.cli.saved_policies import SavedPolicies
from hotloop.errors import SettingError
from hotloop.io.paths import real_path
from hotloop.io.run_folder import BEST, CHECKPOINT
from hotloop.reports.grid import seed_folder
from hotloop.training.progress import say

_FORMATS = {".onnx": "onnx", "": "policy"}


@dataclass(frozen=True)
class Export(SavedPolicies):
    """Write a saved policy as an ONNX file, or as a small folder without the replay and the optimiser."""

    out: Path = Path("policy.onnx")
    """An .onnx file, or a folder. Several seeds become NAME-seed-0.onnx, or seed-0 in that folder, and so on."""
    format: Literal["onnx", "policy"] | None = None
    """None follows the ending of --out: .onnx, or none for a folder."""

    def run(self) -> int:
        if (kind := self.format or _FORMATS.get(self.out.suffix.lower())) is None:
            raise SettingError(
                f"The name {self.out} tells no format. End it in .onnx, give a folder's name with no ending, or "
                "give --format."
            )
        if kind == "policy" and self.out.suffix.lower() == ".onnx":
            raise SettingError(f"--format policy writes a folder, which {self.out} is no name for. Give one as --out.")
        if kind == "onnx" and (self.out.is_dir() or not self.out.name):
            raise SettingError(f"{self.out} is a folder. Give a file's name as --out, such as policy.onnx.")
        search, archives = self.searching.build(), self.archives()
        targets = {seed: self._place_of(seed, kind) for seed in seed_folders(self.path)} or {0: self.out}
        for target in {self.out, *targets.values()} if kind == "policy" else ():
            _require_spare(target, [archive.folder for archive in archives.values()])
        for seed, policy in self.load(archives, device="cpu").items():
            policy = policy.with_options(search=search)
            (policy.export_onnx if kind == "onnx" else policy.save)(targets[seed])
            say(f"Wrote {targets[seed]}, from {archives[seed].folder}")
        return 0

    def _place_of(self, seed: int, kind: str) -> Path:
        if kind == "policy":
            return self.out / seed_folder(seed)
        return self.out.with_stem(f"{self.out.stem}-{seed_folder(seed)}")


def _require_spare(folder: Path, sources: list[Path]) -> None:
    """A policy in a run's folder would hide its checkpoint, or take the place of its best."""
    place = real_path(folder)
    is_of_a_run = (
        holds_run(place) or holds_sweep(place) or (place.name in (BEST, CHECKPOINT) and holds_run(place.parent))
    )
    if is_of_a_run or place in map(real_path, sources):
        raise SettingError(f"{folder} belongs to a run, or is what is being exported. Give a new folder as --out.")
