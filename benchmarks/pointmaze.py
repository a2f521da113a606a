"""Regenerate OGBench's pointmaze-medium-navigate dataset, with no download. Needs the ogbench package.

python benchmarks/pointmaze.py pointmaze-medium-navigate-v0.npz [EPISODES]
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

ROWS = 1001
ACTION_NOISE = 0.5


def regenerate(path, episodes=300, seed=0):
    """Write `episodes` episodes to `path`, and a tenth as many to the `-val` file beside it."""
    path, rng = Path(path), np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    outer_state = np.random.get_state()
    np.random.seed(seed)  # the maze jitters starts and goals with NumPy's global generator
    with gym.make("ogbench:pointmaze-medium-v0", terminate_at_goal=False, max_episode_steps=ROWS) as env:
        env.reset(seed=seed)
        env.action_space.seed(seed)
        for file, count in ((path, episodes), (path.with_stem(f"{path.stem}-val"), max(1, episodes // 10))):
            rows = np.concatenate([wander(env, rng) for _ in range(count)])
            arrays = dict(zip(("observations", "actions", "qpos", "qvel"), rows.swapaxes(0, 1), strict=True))
            np.savez_compressed(file, **arrays, terminals=np.arange(1, len(rows) + 1) % ROWS == 0)
    np.random.set_state(outer_state)


def wander(env, rng):
    """One episode of noisy walks to goal after goal, as [row, (observation, action, qpos, qvel), xy]."""
    maze = env.unwrapped
    free = [tuple(cell) for cell in np.argwhere(maze.maze_map == 0)]
    goals = [cell for cell in free if not is_corridor(maze.maze_map, *cell)]
    task = {"init_ij": free[rng.integers(len(free))], "goal_ij": goals[rng.integers(len(goals))]}
    obs, _ = env.reset(options={"task_info": task})
    rows, waypoints = [], {}
    for _ in range(ROWS):
        here = maze.get_xy()
        cells = maze.xy_to_ij(here), maze.xy_to_ij(maze.cur_goal_xy)
        if cells not in waypoints:  # the oracle searches the whole maze, and its answer depends only on the cells
            waypoints[cells] = maze.get_oracle_subgoal(here, maze.cur_goal_xy)[0]
        heading = waypoints[cells] - here
        action = np.clip(heading / (np.linalg.norm(heading) + 1e-6) + rng.normal(0, ACTION_NOISE, 2), -1, 1)
        next_obs, _, _, _, info = env.step(action)
        rows.append((obs, action, info["prev_qpos"], info["prev_qvel"]))
        if info["success"]:
            maze.set_goal(goals[rng.integers(len(goals))])
        obs = next_obs
    return np.array(rows, np.float32)


def is_corridor(walls, i, j):
    return (walls[i - 1, j], walls[i + 1, j], walls[i, j - 1], walls[i, j + 1]) in ((0, 0, 1, 1), (1, 1, 0, 0))


if __name__ == "__main__":
    regenerate(sys.argv[1], *map(int, sys.argv[2:]))
