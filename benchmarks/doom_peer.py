"""Sample Factory's own Doom example for `doom.py`. It also prints when each rollout has been learned from."""

import sys
import time

from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.train import make_runner
from sf_examples.vizdoom.train_vizdoom import parse_vizdoom_cfg, register_vizdoom_components


def note_frames(runner, message, policy):
    print(f"\nlearned {message[LEARNER_ENV_STEPS]} frames at {time.perf_counter()}", flush=True)


if __name__ == "__main__":
    register_vizdoom_components()
    _, runner = make_runner(parse_vizdoom_cfg())
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(note_frames)
    sys.exit(runner.init() or runner.run())
