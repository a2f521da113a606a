"""UNTRIED: written from Isaac Lab's documentation, and never run on Isaac Lab, which needs an NVIDIA GPU.

Its base class has run on mjlab, which follows Isaac Lab's API. Start Isaac Sim's app as its tutorials do, and then:

    config.compute_final_obs = True  # in the releases that have it
    env = IsaacLab(gymnasium.make("Isaac-Cartpole-v0", cfg=config))
    hl.Trainer(env, hl.PPO.rsl_rl(actor_keys=("policy",)), device=env.device, log_info=("log",)).train(10_000_000)
"""

from hotloop.envs.manager_based import ManagerBasedAdapter


class IsaacLab(ManagerBasedAdapter):
    """A `ManagerBasedRLEnv`. Observations are its dict of groups, such as "policy" and "critic"."""

    simulator_name = "Isaac Lab"

    def advance(self, action):
        if not getattr(self.simulator.cfg, "compute_final_obs", False):
            return super().advance(action)
        outcome = self.step_simulator(action)
        # final_obs is absent until an episode ends, and can then linger, so only the flags say which of its rows count.
        return self.with_finals(outcome, self.info.get("final_obs", outcome.obs))
