"""The second stage of gpu.py: the speeds that have a target, each with the profiles of its graphs.

A rehearsal leaves the compiled rows out, since the first stage compiles each agent.
"""

from functools import partial

import flow_speed
import numpy as np
import planning as planners
import torch

import hotloop as hl
from hotloop.planning import WorldModel


def steps_per_second(target, trainer, rounds):
    """Past the warm-up and the capture, which take the first four rounds."""
    size = trainer.agent.round_steps * trainer.env.num_envs
    trainer.train(5 * size)
    return rounds * size / target.seconds(partial(trainer.train, rounds * size))


def ppo(target):
    tuned = hl.PPO(rollout_steps=32, minibatch_size=target.size(2**17, 256), epochs=4, lr=5e-3)
    runs = {"Defaults": (hl.PPO(), target.size(4096, 64), False), "4 epochs": (tuned, target.size(2**15, 16), False)}
    if target.is_card:
        runs["4 epochs, compiled"] = tuned, 2**15, True
    for name, (settings, num_envs, compiled) in runs.items():
        options = {"num_envs": num_envs, "total_steps": 10**9, "log_every": 10**9, "compile": compiled}
        with target.trainer("hotloop/CartPole-v1", settings, **options) as trainer:
            rate = steps_per_second(target, trainer, rounds=target.size(60, 1))
            yield f"\n{name}, {num_envs:,} CartPoles: **{rate:,.0f} steps a second**, and {trainer.evaluate(20)}."
            yield from target.profiles(trainer.engine.mode.graphs)


def fmq(target):
    settings = target.size(hl.FMQ.published(), hl.FMQ.published(hidden=(16,), batch_size=8))
    variants = [{}, {"precision": "tf32"}, {"precision": "bfloat16"}]
    for options in variants + [{"precision": "tf32", "compile": True}] * target.is_card:
        trainer = target.trainer(None, settings, dataset=flow_speed.random_dataset(), pretrain_updates=8, **options)
        trainer.pretrain()
        (update,) = trainer.engine.mode.graphs
        taken = target.microseconds({"update": update}, 20)["update"]
        yield f"\nFMQ's published offline update, {options or 'in float32'}: **{taken / 1000:.2f} ms**."
        yield from target.profiles([update])


def flash_sac(target):
    """Every second update also trains the actor. Each kind is one graph launch."""
    settings = target.size(hl.SAC.flash(), hl.SAC.flash(hidden=(8,), batch_size=8, learning_starts=8, capacity=100))
    for options in [{}, {"precision": "bfloat16"}] + [{"precision": "bfloat16", "compile": True}] * target.is_card:
        num_envs = target.size(1024, 2)
        with target.trainer(
            "hotloop/Pendulum-v1", settings, num_envs=num_envs, total_steps=10**8, **options
        ) as trainer:
            trainer.train(trainer.algorithm.learning_starts + 6 * num_envs)
            updates = {graph.name: graph for graph in trainer.engine.mode.graphs if "update" in graph.name}
            for name, taken in target.microseconds(updates, 20).items():
                rows = trainer.algorithm.batch_size
                yield f"\n{name} on {rows:,} rows, {options or 'in float32'}: **{taken / 1000:.2f} ms**."
            yield from target.profiles(updates.values())


def planning(target):
    device, problem = target.device, target.size(planners.LARGE, planners.SMALL._replace(iterations=1))
    world_model = WorldModel(planners.STATE, planners.ACTION, problem.hidden).to(device)
    models = {
        "one MLP": planners.mlp_model(problem.hidden, device),
        "a sampled WorldModel of 5": partial(world_model, generator=torch.Generator(device)),
    }
    state = torch.randn(1, planners.STATE, device=device)
    for name, model in models.items():
        plan = planners.our_planner(model, problem).plan
        graph = target.graph_type(plan)
        captured, eager = target.microseconds(
            {"captured": partial(graph, state), "eager": partial(plan, state)}, 5
        ).values()
        yield f"\nOne CEM plan through {name} ({problem}): **{captured / 1000:.2f} ms**, and {eager / 1000:.1f} eager."
        yield from target.profiles([graph])


def doom(target):
    """Sample Factory's published recipe: rollouts of 32 steps, and one pass over each. A decision is four frames."""
    for engines in target.size((32, 64, 16), (2,)):
        rollout = target.size(32, 4)
        settings = hl.PPO(rollout_steps=rollout, epochs=1, minibatch_size=min(1024, rollout * engines), lr=2.5e-4)
        with target.trainer("VizdoomBasic-v1", settings, num_envs=engines, total_steps=10**7) as trainer:
            rate = steps_per_second(target, trainer, rounds=target.size(1024 // engines, 1))
            yield f"\nPPO on Doom with {engines} engines: **{4 * rate:,.0f} frames a second**."
            yield from target.profiles(trainer.engine.mode.graphs)


def acting(target):
    agents = {
        "DQN": ("hotloop/CartPole-v1", hl.DQN()),
        "PPO": ("hotloop/Pendulum-v1", hl.PPO()),
        "FMQ": ("hotloop/Pendulum-v1", hl.FMQ()),
        "MPC": ("hotloop/Pendulum-v1", target.size(hl.MPC(), hl.MPC(horizon=2, iterations=1))),
    }
    graphs = []
    yield "| Agent | One action, µs | Eager µs | Evaluating 10 episodes, ms | Eager ms |\n|---|---|---|---|---|"
    for name, (env, settings) in agents.items():
        policy = target.trainer(env, settings).policy
        policies = {"captured": policy, "eager": policy.with_options(capture=False)}
        obs = np.zeros(policy.observation_space.shape)
        actions = target.microseconds({kind: partial(each.act, obs) for kind, each in policies.items()}, 20).values()
        evaluations = [1000 * target.seconds(partial(hl.evaluate, each, env)) for each in policies.values()]
        yield f"| {name} | {' | '.join(f'{taken:,.0f}' for taken in (*actions, *evaluations))} |"
        for graph in policy.graphs.graphs.values():
            graph.name = f"{name}'s action"
            graphs.append(graph)
    yield from target.profiles(graphs)
