"""`hotloop bench`."""

from dataclasses import dataclass, replace

from hotloop.cli.flags import words_of
from hotloop.cli.recipe import Recipe
from hotloop.cli.scores import print_table
from hotloop.cli.train import Settings, Train
from hotloop.kernels.fused import noting_paths
from hotloop.kernels.mlp import Architecture
from hotloop.reports.timing import Timing, time_pretraining, time_training
from hotloop.settings import require_positive


@dataclass(frozen=True, kw_only=True)
class Bench(Train[Settings]):
    """Show where a run's time goes. It takes the arguments of train, but logs, evaluates and saves nothing."""

    seconds: float = 3.0
    """How long each measurement lasts, after its warm-up."""

    def run(self, typed: set[str]) -> int:
        require_positive(seconds=self.seconds)
        wanted = self.wanted(typed)
        recipe = Recipe.in_its_folder(wanted, words_of(self.trust)) if wanted.get("resume") else Recipe.of(wanted)
        recipe = replace(recipe, options=replace(recipe.options, run_dir=None, eval_every=None))
        with recipe.trainer() as trainer, noting_paths() as paths:
            offline = trainer.pretrain_updates and time_pretraining(trainer, self.seconds)
            online = trainer.total_steps and time_training(trainer, self.seconds)
        if offline and trainer.ranks.index == 0:
            print(f"Pretraining: {offline:,.0f} updates/s")
        if online and trainer.ranks.index == 0:
            _show(online)
        if paths and trainer.ranks.index == 0:
            print()
            print_table([("MLP", "runs on"), *((_name(x), " and ".join(sorted(names))) for x, names in paths.items())])
        return 0


def _name(network: Architecture) -> str:
    widths = "-".join(map(str, network.widths))
    return widths if network.members is None else f"{network.members} of {widths}"


def _show(timing: Timing) -> None:
    whole = sum(timing.parts.values())
    print(f"Training: {timing.steps_per_second:,.0f} steps/s and {timing.updates_per_second:,.0f} updates/s\n")
    parts = timing.parts | {"all parts": whole, "the real loop": 1 / timing.steps_per_second}
    rows = [(name, f"{seconds * 1e6:,.3f}", f"{seconds / whole:.0%}") for name, seconds in parts.items()]
    print_table([("part", "microseconds a step", "share"), *rows])
    print("\nEach part was run by itself, and waited for.")
    if timing.one_graph:
        print("In the real loop, environment, acting and storing are one graph. Here each was a graph of its own.")
    if timing.overlaps:
        print("In the real loop, the update runs while the environments step.")
