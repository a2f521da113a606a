"""Steer a trained flow policy with a reward that it never saw, and no retraining. Draws steering.png."""

from two_routes import demonstrations, draw, flow_policy

import hotloop as hl


def keep_right(obs, actions):
    """How far right a chunk of actions, [rows, chunk, 2], takes a point that has yet to choose its side."""
    return actions[:, :, 0].sum(1) * (obs[:, 1] < -0.4)


def steered(policy):
    return policy.with_options(search=hl.flow.Guided(temperature=1.5), reward=keep_right)


if __name__ == "__main__":
    policy = flow_policy(demonstrations(), 12_000)
    draw({"As trained": policy, "Guided": steered(policy)}, "steering.png")
