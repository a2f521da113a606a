"""CEM against TorchRL's planner on the same model, and what hl.MPC() scores after 3,000 steps."""

import argparse
import statistics
import time
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import torch
from learning import EVALUATION_SEED
from timing import machine, microseconds_per_call

import hotloop as hl
from hotloop.nets import MLP
from hotloop.planning import CEM

STATE, ACTION = 17, 6  # the sizes of HalfCheetah


class Problem(NamedTuple):
    hidden: tuple[int, ...]
    population: int
    elites: int
    horizon: int
    iterations: int

    def __str__(self):
        model = f"{len(self.hidden)} x {self.hidden[0]}" if self.hidden else "Linear"
        return f"{model}, {self.population:,} plans, horizon {self.horizon}, {self.iterations} iterations"


SMALL = Problem((64, 64), population=100, elites=15, horizon=10, iterations=10)  # CEM's defaults, MPC's widths
LARGE = Problem((256, 256), population=1000, elites=100, horizon=20, iterations=5)
LINEAR = SMALL._replace(hidden=())  # so cheap a model leaves mostly the planners' own work
RACES = [(LINEAR, 1), (LINEAR, 64), (SMALL, 1), (SMALL, 64), (LARGE, 1)]


def mlp_model(hidden, device):
    network = MLP(STATE + ACTION, hidden, STATE + 1).to(device)

    def model(state, action):
        outputs = network(torch.cat([state, action], -1))
        return state + outputs[..., :STATE], outputs[..., STATE], None

    return model


def our_planner(model, problem):
    """TorchRL's neither smooths nor converges, so both are off here."""
    sizes = {"population": problem.population, "elites": problem.elites, "iterations": problem.iterations}
    return CEM(model, [-1] * ACTION, [1] * ACTION, problem.horizon, smoothing=0, tolerance=0, **sizes)


def torchrl_plan(model, problem, states):
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.data import Bounded, Composite, Unbounded
    from torchrl.envs.model_based import ModelBasedEnvBase
    from torchrl.modules import CEMPlanner

    class Imagined(ModelBasedEnvBase):
        def _reset(self, tensordict, **kwargs):
            raise NotImplementedError("A planner starts from given states.")

    def step(state, action):
        next_state, reward, _ = model(state, action)
        return next_state, reward[..., None]

    env = Imagined(TensorDictModule(step, ["state", "action"], ["state", "reward"]), device=states.device)
    env.observation_spec, env.state_spec = Composite(state=Unbounded(STATE)), Composite(state=Unbounded(STATE))
    env.action_spec, env.reward_spec = Bounded(-1, 1, (ACTION,)), Unbounded(1)
    planner = CEMPlanner(env, problem.horizon, problem.iterations, problem.population, problem.elites)
    return torch.no_grad()(lambda: planner.planning(TensorDict({"state": states}, [len(states)])))


@torch.no_grad()
def model_calls(model, problem, states):
    """As many calls as one plan makes, and nothing else: about the least that a planner can take."""
    state = states.repeat(problem.population, 1)
    action = state.new_zeros(len(state), ACTION)
    for _ in range(problem.horizon * problem.iterations):
        model(state, action)


def race(rounds, device):
    yield "| One plan | States | hotloop ms | TorchRL ms | The model alone, eager ms | Against TorchRL |"
    yield "|---|---|---|---|---|---|"
    for problem, count in RACES:
        model, states = mlp_model(problem.hidden, device), torch.randn(count, STATE, device=device)
        plan = partial(hl.capture(our_planner(model, problem).plan), states)
        for _ in range(4):  # past the guarded calls and the capture
            plan()
        contestants = {
            "ours": plan,
            "theirs": torchrl_plan(model, problem, states),
            "model": partial(model_calls, model, problem, states),
        }
        ours, theirs, alone = (t / 1000 for t in microseconds_per_call(contestants, 1, rounds, device).values())
        yield f"| {problem} | {count} | {ours:.1f} | {theirs:.1f} | {alone:.1f} | {theirs / ours:.1f} |"


def learning(envs, seeds, device):
    yield "| hl.MPC(), 3,000 steps, 20 episodes | Median | Each seed | CPU seconds to train a seed |\n|---|---|---|---|"
    for env in envs:
        scores, seconds = [], 0.0
        for seed in seeds:
            with hl.Trainer(env, hl.MPC(), seed=seed, device=device, progress=False) as trainer:
                start = time.process_time()
                trainer.train(3000)
                seconds += time.process_time() - start
                together = gym.make_vec(env, 20, vectorization_mode="sync")  # so that planning is batched
                scores.append(trainer.evaluate(20, seed=EVALUATION_SEED, env=together).mean_return)
        listed = ", ".join(f"{score:.1f}" for score in scores)
        yield f"| {env} | {statistics.median(scores):.1f} | {listed} | {seconds / len(scores):.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["race", "learning"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--envs", nargs="+", default=["Pendulum-v1", "CartPole-v1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine(args.device))
    parts = {"race": partial(race, args.rounds), "learning": partial(learning, args.envs, args.seeds)}
    for line in parts[args.part](args.device):
        print(line, flush=True)


if __name__ == "__main__":
    main()
