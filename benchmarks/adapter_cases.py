"""For each adapter: a task of its real package, that package's own way to step it, and something to learn.

A reference uses nothing of hotloop. It gives each row's steps as (observation, reward, terminated, truncated), at
least as far as the end of that row's first episode.
"""

import functools
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

import hotloop as hl


class Case:
    packages: tuple[str, ...]  # as pip names them
    adapter: str  # the class that hotloop must choose
    num_envs = None  # for an id or a factory
    steps = 60  # in which every row's first episode ends
    endings = ("terminated", "truncated")  # that those episodes must show
    tolerance = 0.0
    whole_episodes = False  # whether to play as an evaluation does
    training_steps: int
    goal = None  # a return that training must get from below to above. Without one, it only has to update.

    def make(self, seed):
        """What a user would pass as `env`. Only a package that takes no seed later may use `seed`."""
        raise NotImplementedError

    def reference(self, seed, actions, start):
        """`actions` is [steps, rows, ...]. `start` is the adapter's, for a package that cannot repeat it by a seed."""
        raise NotImplementedError

    def training(self):
        """An environment and an algorithm."""
        raise NotImplementedError


def first_episode(env, seed, actions):
    """Of one Gymnasium environment."""
    env.reset(seed=seed)
    steps = []
    for action in actions:
        steps.append(env.step(action)[:4])
        if any(steps[-1][2:]):
            break
    return steps


def by_row(steps):
    """From a batch's results at each step."""
    return [[tuple(part[row] for part in step[:4]) for step in steps] for row in range(len(steps[0][1]))]


def short_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=20)


class Gymnasium(Case):
    packages, adapter, num_envs = ("gymnasium",), "SingleEnvs", 8
    training_steps, goal = 20_000, 150

    def make(self, seed):
        return short_cartpole

    def reference(self, seed, actions, start):
        return [first_episode(short_cartpole(), seed + row, own) for row, own in enumerate(actions.T)]

    def training(self):
        return "CartPole-v1", hl.PPO()


class GymnasiumSync(Gymnasium):
    """A wrapper keeps hotloop from stepping the members itself, so it meets Gymnasium's next-step resets."""

    adapter, num_envs = "VectorAdapter", None

    def batch(self, **options):
        return gym.vector.VectorWrapper(gym.make_vec("CartPole-v1", 8, "sync", **options))

    def make(self, seed):
        return self.batch(max_episode_steps=20)

    def training(self):
        return self.batch(), hl.PPO()


class GymnasiumAsync(GymnasiumSync):
    def batch(self, **options):
        return gym.make_vec("CartPole-v1", 4, "async", {"autoreset_mode": AutoresetMode.SAME_STEP}, **options)


class Sb3(GymnasiumSync):
    packages, adapter = ("stable-baselines3",), "Sb3Adapter"

    def batch(self, **options):
        from stable_baselines3.common.vec_env import SubprocVecEnv

        return SubprocVecEnv([lambda: gym.make("CartPole-v1", **options)] * 4, start_method="fork")


class Envpool(Case):
    packages, adapter, training_steps, goal = ("envpool",), "PoolAdapter", 20_000, 150

    def make(self, seed, limit=20):
        import envpool

        return envpool.make("CartPole-v1", env_type="gymnasium", num_envs=8, seed=seed, max_episode_steps=limit)

    def reference(self, seed, actions, start):
        pool = self.make(seed)
        pool.reset()
        return by_row([pool.step(action) for action in actions])

    def training(self):
        return self.make(0, limit=500), hl.PPO()


class Ale(Case):
    """The adapter gets same-step resets. The reference has next-step ones, which show the final frame as it is."""

    packages, adapter, endings = ("ale-py",), "PoolAdapter", ("truncated",)
    training_steps, goal = 30_000, 20

    def games(self, count, frames, **options):
        import ale_py

        pictures = {"img_height": 42, "img_width": 42, "stack_num": 1, "max_num_frames_per_episode": frames}
        return ale_py.AtariVectorEnv("road_runner", count, reward_clipping=False, **pictures, **options)

    def make(self, seed):
        return self.games(2, 200, autoreset_mode=AutoresetMode.SAME_STEP)

    def reference(self, seed, actions, start):
        games = self.games(2, 200)
        games.reset(seed=seed)
        return by_row([tuple(map(np.copy, games.step(action)[:4])) for action in actions])

    def training(self):
        return self.games(8, 800), hl.PPO(rollout_steps=64, epochs=2, frame_stack=1)


class Atari(Case):
    """Dopamine's protocol, which Gymnasium's AtariPreprocessing follows. The time limit takes 27,000 steps to reach."""

    packages, adapter, endings = ("ale-py", "opencv-python-headless"), "Atari", ("terminated",)
    steps, training_steps = 400, 640

    def make(self, seed):
        torch.set_num_threads(2)  # so that the games are in worker processes
        games = hl.envs.Atari("Breakout", 2, protocol="dopamine", device="cpu")
        torch.set_num_threads(1)
        return games

    def reference(self, seed, actions, start):
        game = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Breakout-v5", frameskip=1), noop_max=0)
        game = gym.wrappers.ClipReward(gym.wrappers.ReshapeObservation(game, (1, 84, 84)), -1, 1)
        return [first_episode(game, seed + row, own) for row, own in enumerate(actions.T)]

    def training(self):
        return self.make(0), hl.PPO(rollout_steps=64, epochs=1)


class Doom(Case):
    """The engine shows nothing after an episode's end, so the last frame before it is the final one."""

    packages, adapter, num_envs = ("vizdoom",), "Doom", 4
    steps, training_steps = 80, 512

    def make(self, seed):
        return "VizdoomBasic-v1"

    def reference(self, seed, actions, start):
        import vizdoom

        game = vizdoom.DoomGame()
        game.load_config(str(Path(vizdoom.scenarios_path, "basic.cfg")))
        game.set_window_visible(False)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.CRCGCB)
        game.init()
        try:
            return [list(self.episode(game, seed + row, own)) for row, own in enumerate(actions.T)]
        finally:
            game.close()

    def episode(self, game, seed, actions):
        def frame():
            return game.get_state().screen_buffer[:, np.arange(72) * 120 // 72][..., np.arange(128) * 160 // 128]

        game.set_seed(random.Random(seed).getrandbits(31))
        game.new_episode()
        for action in actions:
            before, reward = frame(), game.make_action([action == 3, action == 2, action == 1], 4)
            if game.is_episode_finished():
                timed_out = game.is_episode_timeout_reached()
                yield before, reward, not timed_out, timed_out
                return
            yield frame(), reward, False, False

    def training(self):
        return self.make(0), hl.PPO(rollout_steps=64, epochs=1)


class PettingZoo(Case):
    packages, adapter, num_envs = ("pettingzoo", "mpe2"), "ParallelEnvs", 2
    steps, endings, training_steps, goal = 30, ("truncated",), 10_000, -18

    def make(self, seed):
        from mpe2.simple_spread.simple_spread import parallel_env

        return parallel_env

    def reference(self, seed, actions, start):
        rows = []
        for copy, own in enumerate(np.split(actions, self.num_envs, axis=1)):
            env, steps = self.make(seed)(), []
            env.reset(seed=seed + copy)
            names = env.possible_agents
            while env.agents:
                results = env.step(dict(zip(names, own[len(steps)], strict=True)))
                steps.append([[part[name] for name in names] for part in results])
            rows += by_row(steps)
        return rows

    def training(self):
        from mpe2.simple.simple import parallel_env

        return parallel_env, hl.PPO(gamma=0.9)


class ManiSkill(Case):
    packages, adapter = ("mani-skill",), "ManiSkillAdapter"
    steps, endings, tolerance, training_steps, goal = 12, ("truncated",), 1e-5, 8_000, 50

    def make(self, seed, limit=5):
        options = {"num_envs": 1, "obs_mode": "state", "sim_backend": "cpu", "render_backend": "none"}
        return gym.make("mani_skill.envs:MS-CartpoleBalance-v1", max_episode_steps=limit, **options)

    def reference(self, seed, actions, start):
        return by_row(first_episode(self.make(seed), [seed], torch.from_numpy(actions)))

    def training(self):
        return self.make(0, limit=1000), hl.PPO(rollout_steps=512)


class Playground(Case):
    packages, adapter, num_envs = ("playground",), "PlaygroundAdapter", 32
    steps, endings, tolerance, training_steps, goal = 201, ("truncated",), 1e-3, 100_000, 150
    limit = 200

    @functools.cached_property
    def task(self):
        """One for all the checks, so that JAX compiles it once."""
        from mujoco_playground import registry

        return registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": self.limit})

    def make(self, seed):
        return self.task

    def reference(self, seed, actions, start):
        import jax

        keys = jax.numpy.stack([jax.random.split(jax.random.PRNGKey(seed + row))[0] for row in range(self.num_envs)])
        state, step, steps = jax.jit(jax.vmap(self.task.reset))(keys), jax.jit(jax.vmap(self.task.step)), []
        for age, action in enumerate(actions[: self.limit], 1):
            state = step(state, action)
            results = state.obs, state.reward, state.done > 0, [age == self.limit] * self.num_envs
            steps.append([np.asarray(part) for part in results])
        return by_row(steps)

    def training(self):
        return self.task, hl.PPO(rollout_steps=64, minibatch_size=256, epochs=4)


class Mjlab(Case):
    """The reference is a second simulator whose episodes never end, so that it resets nothing."""

    packages, adapter, whole_episodes = ("mjlab",), "MjlabAdapter", True
    steps, endings, tolerance, training_steps, goal = 12, ("truncated",), 1e-4, 51_200, 1.5
    limit = 10

    def simulator(self, count, limit=None):
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks.registry import load_env_cfg

        config = load_env_cfg("Mjlab-Cartpole-Balance")
        config.scene.num_envs = count
        if limit is None:
            config.terminations = {}
        else:
            config.episode_length_s = limit * config.decimation * config.sim.mujoco.timestep
        return ManagerBasedRlEnv(config, "cpu")

    def make(self, seed):
        return self.simulator(4, self.limit)

    def reference(self, seed, actions, start):
        simulator, steps = self.simulator(4), []
        simulator.reset()
        position, cos, sin, *speeds = start["critic"].T
        simulator.sim.data.qpos[:] = torch.stack([position, torch.atan2(sin, cos)], 1)
        simulator.sim.data.qvel[:] = torch.stack(speeds, 1)
        for age, action in enumerate(torch.from_numpy(actions[: self.limit]), 1):
            obs, reward, terminated, *_ = simulator.step(action)
            groups = [dict(zip(obs, row, strict=True)) for row in zip(*obs.values(), strict=True)]
            steps.append([groups, reward.clone(), terminated.clone(), [age == self.limit] * len(reward)])
        return by_row(steps)

    def training(self):
        """Episodes of 40 steps, whose best return is 2."""
        keys = {"actor_keys": ("actor",), "critic_keys": ("critic",)}
        return self.simulator(128, 40), hl.PPO(rollout_steps=16, minibatch_size=256, epochs=8, gamma=0.95, **keys)


CASES = {
    "gymnasium": Gymnasium,
    "gymnasium-sync": GymnasiumSync,
    "gymnasium-async": GymnasiumAsync,
    "sb3": Sb3,
    "envpool": Envpool,
    "ale": Ale,
    "atari": Atari,
    "doom": Doom,
    "pettingzoo": PettingZoo,
    "maniskill": ManiSkill,
    "playground": Playground,
    "mjlab": Mjlab,
}
