"""Runs in Sample Factory's own environment: train briefly, then record what its network makes of some frames."""

import sys
from pathlib import Path

import numpy as np
import torch
from sample_factory.algo.utils.make_env import make_env_func_batched
from sample_factory.cfg.arguments import load_from_checkpoint
from sample_factory.model.actor_critic import create_actor_critic
from sample_factory.model.model_utils import get_rnn_size
from sample_factory.train import run_rl
from sample_factory.utils.attr_dict import AttrDict
from sf_examples.vizdoom.train_vizdoom import parse_vizdoom_cfg, register_vizdoom_components

SHORT = "--device=cpu --serial_mode=True --async_rl=False --num_workers=1 --num_envs_per_worker=2 --batch_size=64"


def main(folder, *flags):
    register_vizdoom_components()
    flags = [*SHORT.split(), "--train_for_env_steps=600", f"--train_dir={folder}", "--experiment=run", *flags]
    run_rl(parse_vizdoom_cfg(argv=flags))

    cfg = load_from_checkpoint(parse_vizdoom_cfg(argv=flags, evaluation=True))
    env = make_env_func_batched(cfg, AttrDict(worker_index=0, vector_index=0, env_id=0))
    model = create_actor_critic(cfg, env.observation_space, env.action_space).eval()
    latest = max(Path(folder).glob("run/checkpoint_p0/checkpoint_*.pth"))
    model.load_state_dict(torch.load(latest, weights_only=True)["model"])
    obs, state, steps = env.reset()[0], torch.zeros(1, get_rnn_size(cfg)), []
    with torch.no_grad():
        for _ in range(8):
            frame = obs["obs"].clone()
            result = model(model.normalize_obs(obs), state)
            model.returns_normalizer(value := result["values"].reshape(1), denormalize=True)
            steps.append((frame, result["action_logits"], value))
            state, obs = result["new_rnn_states"], env.step(result["actions"].numpy())[0]
    env.close()
    np.savez(Path(folder, "expected.npz"), *(torch.cat(column).numpy() for column in zip(*steps, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
