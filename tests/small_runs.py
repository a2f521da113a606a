"""A short run of each agent, with a task on the device and with one on the host."""

from functools import partial

from toys import NESTED, Anything, random_play, small_dqn, small_fmq, small_mpc, small_ppo, small_sac, trainer

CASES = {
    "dqn": ("hotloop/CartPole-v1", small_dqn(lr=1e-4, target_interval=1000)),
    "dqn-host": (partial(Anything, masked=True), small_dqn(lr=1e-4, frame_stack=2, quantiles=3)),
    "ppo": ("hotloop/Pendulum-v1", small_ppo(lr=1e-4)),
    "ppo-host": (partial(Anything, NESTED, pay=lambda obs, action: action), small_ppo(lr=1e-4, recurrent=True)),
    "sac": ("hotloop/Pendulum-v1", small_sac(lr=1e-4, updates_per_step=0.25)),
    "flash": ("hotloop/Pendulum-v1", small_sac(lr=1e-4, updates_per_step=0.25, recipe="flash")),
    "fmq": ("hotloop/Pendulum-v1", small_fmq(lr=1e-4, chunk=2, updates_per_step=0.1)),
    "mpc": ("hotloop/Pendulum-v1", small_mpc(lr=1e-4)),
}


def trained(name, device, steps=128, **options):
    dataset = random_play() if name == "fmq" else None
    run = trainer(*CASES[name], dataset=dataset, num_envs=4, total_steps=256, device=device, **options)
    if dataset:
        run.pretrain(6)
    run.train(steps)
    return run
