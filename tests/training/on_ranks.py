"""An ordinary script, which test_ranks.py starts under torchrun. Each rank reports into the folder it is given."""

import os
import sys
import time
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file
from toys import Counter, random_play, small_bc, small_dqn, small_fmq, small_mpc, small_ppo, small_sac, trainer

import hotloop as hl
from hotloop.errors import RankError
from hotloop.system.ranks import ALONE

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
CASES = {
    "dqn": ("hotloop/CartPole-v1", small_dqn(), None),
    "ppo": ("hotloop/CartPole-v1", small_ppo(), None),
    "sac": ("hotloop/Pendulum-v1", small_sac(updates_per_step=0.1), None),
    "flash": ("hotloop/Pendulum-v1", small_sac(recipe="flash", updates_per_step=0.1), None),
    "fmq": ("hotloop/Pendulum-v1", small_fmq(updates_per_step=0.1), random_play()),
    "mpc": ("hotloop/Pendulum-v1", small_mpc(), None),
}


def report(name, tensors):
    save_file({key: x.detach().clone().contiguous() for key, x in tensors.items()}, FOLDER / f"{name}-{RANK}")


def train_save_and_resume(name, env, algorithm, dataset):
    run = trainer(env, algorithm, dataset=dataset, num_envs=4, total_steps=256, run_dir=FOLDER / name, log_every=64)
    if dataset:
        run.pretrain(5)
    run.train(136)
    run.save(FOLDER / f"{name}-checkpoint")
    run.train()
    resumed = hl.Trainer.load(FOLDER / f"{name}-checkpoint", run_dir=None, progress=False)
    resumed.train()
    report(name, run.agent.state_dict())
    report(f"{name}-resumed", resumed.agent.state_dict())


def validate():
    dataset, held_out = random_play(episodes=3).split(0.7)
    options = {"pretrain_updates": 8, "log_every": 2, "run_dir": FOLDER / "bc"}
    run = trainer(None, small_bc(), dataset=dataset, validation=held_out, **options)
    run.pretrain(4)
    run.save(FOLDER / "bc-checkpoint")
    run = hl.Trainer.load(FOLDER / "bc-checkpoint")
    run.pretrain()
    report("bc", run.agent.controller.state_dict())


def one_gradient():
    agent = trainer("CartPole-v1", small_dqn(learning_starts=1000), total_steps=64)
    agent.train()
    agent = agent.agent
    batch = agent.replay.draw(16)
    agent.replay.draw = lambda size: batch
    agent.update()
    report("gradient", batch.data | {"gradient": agent.optimizer.mean})


def late_optimisers():
    run = trainer("CartPole-v1", small_dqn(), total_steps=200)
    run.agent.optimizer = hl.Adam(run.agent.controller.parameters())
    run.train(100)
    report("late", run.agent.controller.state_dict())
    run.agent.optimizer.ranks = ALONE
    with warnings.catch_warnings(record=True) as caught:
        run.train()
    (FOLDER / f"drift-{RANK}").write_text(str([str(warning.message) for warning in caught]))


def sums():
    ranks = trainer("CartPole-v1", small_dqn()).ranks
    sizes = 0, 3, 2**15, 2**18
    totals = {str(size): ranks.all_reduce(torch.arange(size, dtype=torch.float64) * (RANK + 1)) for size in sizes}
    report("sums", totals | {"largest": torch.tensor(ranks.largest(-5 + RANK))})


def refusals():
    try:
        trainer("CartPole-v1", small_dqn(gamma=0.9 + RANK / 100))
    except RankError as error:
        (FOLDER / f"refused-{RANK}").write_text(str(error))
    run = trainer("hotloop/CartPole-v1", small_ppo(), log_every=128, total_steps=10**6)
    run.on_log = lambda row: run.stop()
    run.train()
    (FOLDER / f"stopped-{RANK}").write_text(str(run.steps))


class Failing(Counter):
    def step(self, action):
        if RANK == 1 and self.obs[0] == 21:
            raise EOFError("the simulator died")
        return super().step(action)


def failures_on_one_rank():
    """Both ranks must end, with a checkpoint."""
    runs = {
        "simulator": trainer(Failing(99), small_ppo(minibatch_size=8), run_dir=FOLDER / "simulator"),
        "on_log": trainer(Counter, small_dqn(), run_dir=FOLDER / "on_log", log_every=50),
    }
    runs["on_log"].on_log = lambda row: runs["on_log"].save(FOLDER / "never")
    for name, run in runs.items():
        try:
            run.train(10**6)
        except (EOFError, RankError) as error:
            (FOLDER / f"{name}-{RANK}").write_text(f"{run.steps} {error}")


def lose_a_rank():
    run = trainer("hotloop/CartPole-v1", small_ppo(), run_dir=FOLDER / "lost", checkpoint_every=128, total_steps=10**6)
    run.train(300)
    if RANK == 1:
        os._exit(0)  # torchrun sees no failure, so the other rank must notice by itself
    start = time.monotonic()
    try:
        run.train()
    except RankError as error:
        (FOLDER / "survivor").write_text(f"{error} {time.monotonic() - start:.1f} s")


torch.set_num_threads(1)
for name, case in CASES.items():
    train_save_and_resume(name, *case)
validate()
one_gradient()
late_optimisers()
sums()
refusals()
failures_on_one_rank()
lose_a_rank()
