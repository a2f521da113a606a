"""A saved run's options and settings are restored or asked for, and a change takes effect or is refused."""

import dataclasses
import inspect
import pickle
import tomllib
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from toys import (
    Anything,
    Counter,
    assert_same,
    random_play,
    savable_cartpole,
    small_dqn,
    small_fmq,
    small_mpc,
    small_ppo,
    small_sac,
    snapshot,
    trainer,
)

import hotloop as hl
from hotloop.agents import DQNAgent
from hotloop.errors import CheckpointError, EnvError, SettingError, SpaceError
from hotloop.settings import alternatives, declarations, plain_type, takes_code
from hotloop.training.options import ON_LOADING, OnLoading, options_that_are

CARTPOLE, PENDULUM = "hotloop/CartPole-v1", "hotloop/Pendulum-v1"
AGENTS = {
    "dqn": (CARTPOLE, small_dqn),
    "ppo": (PENDULUM, small_ppo),
    "sac": (PENDULUM, small_sac),
    "flash": (PENDULUM, partial(small_sac, recipe="flash", updates_per_step=0.25)),
    "fmq": (PENDULUM, partial(small_fmq, updates_per_step=0.25)),
    "mpc": (PENDULUM, small_mpc),
}
every_agent = pytest.mark.parametrize("name", AGENTS)


def saved(name, path, steps=48, **options):
    env, small = AGENTS[name]
    run = trainer(env, small(), **{"num_envs": 4, "total_steps": 200} | options)
    run.train(steps)
    run.save(path)
    return run


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


UNSET = {"eval_env": None, "env_kwargs": {}, "wrappers": [], "eval_env_kwargs": None, "eval_wrappers": None}
# For each option that is restored: a value that is not its default, and another.
OPTIONS = {
    "num_envs": (4, 2),
    "total_steps": (200, 300),
    "pretrain_updates": (5, 7),
    "device": ("cpu", "auto"),
    "seed": (3, 4),
    "log_every": (16, 8),
    "log_info": (("a",), ("b",)),
    "checkpoint_every": (32, 16),
    "eval_every": (64, 128),
    "eval_episodes": (2, 3),
    "tensorboard": (False, None),
    "capture": (False, True),
    "compile": (True, False),
    "precision": ("tf32", "float32"),
    "deterministic": (True, False),
    "progress": (False, True),
    "image_layout": ("channels_last", "channels_last"),
}


def test_every_option_is_declared_and_tested():
    assert list(inspect.signature(hl.Trainer).parameters)[2:] == list(ON_LOADING)
    assert list(OPTIONS) == options_that_are(OnLoading.RESTORED)


@pytest.mark.filterwarnings("ignore:The run goes on with its weights")
def test_every_option_is_restored_and_can_be_changed(tmp_path):
    first = {name: values[0] for name, values in OPTIONS.items()}
    hl.Trainer(CARTPOLE, small_dqn(), run_dir=tmp_path, **first).save(tmp_path / "saved")
    load = partial(hl.Trainer.load, tmp_path / "saved", run_dir=tmp_path)
    assert load()._options() == first | UNSET
    for name, (_, other) in OPTIONS.items():
        assert load(**{name: other})._options() == first | UNSET | {name: other}
    with pytest.raises(SettingError, match="begins a new run"):
        load(start_from=tmp_path / "saved")


def other_values(value, hint):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 if isinstance(value, int) else value / 2, 1, 0.25]
    if isinstance(value, tuple):
        return [(*value, value[0] if value else 4)]
    kinds = [plain_type(kind) for kind in alternatives(hint)]
    words = [word for kind in kinds for word in getattr(kind, "__args__", ()) if isinstance(word, str)]
    return [*words, *(x for kind, x in {bool: True, int: 2, float: 0.5}.items() if kind in kinds)]


def one_change(settings, name):
    for value in other_values(getattr(settings, name), declarations(type(settings))[name]):
        try:
            if value != getattr(settings, name):
                return getattr(dataclasses.replace(settings, **{name: value}), name)
        except SettingError:
            continue
    return None


@every_agent
def test_every_setting_that_is_changed_takes_effect_or_is_refused_by_its_name(name, tmp_path):
    """With no step taken yet, a changed run must be the very run that is built with that setting."""
    env, small = AGENTS[name]
    build = partial(trainer, env, num_envs=4, total_steps=32)
    (source := build(small())).save(tmp_path)
    settings, applied = source.agent.settings, []
    for setting, hint in declarations(type(settings)).items():
        if takes_code(hint) or (value := one_change(settings, setting)) is None:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", hl.HotloopWarning)
            try:
                changed = hl.Trainer.load(tmp_path, changes={setting: value})
            except (SettingError, SpaceError) as error:
                assert setting in str(error)
                continue
            built = build(dataclasses.replace(settings, **{setting: value}))
            changed.train(), built.train()
        assert getattr(changed.agent.settings, setting) == value
        torch.testing.assert_close(
            changed.agent.controller.state_dict(), built.agent.controller.state_dict(), rtol=0, atol=0, msg=setting
        )
        applied.append(setting)
    assert {"lr", "gamma"} <= set(applied) and "hidden" not in applied


@every_agent
def test_a_new_rate_runs_and_is_recorded_and_all_else_stays(name, tmp_path):
    before = saved(name, tmp_path / "checkpoint", run_dir=tmp_path)
    run = hl.Trainer.load(tmp_path, changes={"lr": 1e-7})
    assert 0 < run.train(48)["lr"] < 1.01e-7
    assert run.agent.settings == dataclasses.replace(before.agent.settings, lr=1e-7)
    assert tomllib.loads((tmp_path / "run.toml").read_text())["settings"]["lr"] == 1e-7
    with pytest.raises(SettingError, match="Did you mean 'lr'"):
        hl.Trainer.load(tmp_path, changes={"learning_rate": 1})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unscheduled(hl.DQN):
    """As an agent of one's own, whose rate is set only when its optimiser is made."""

    def build(self, spec, run):
        return type("Agent", (DQNAgent,), {"anneal": lambda self, clock: None})(self, spec, run)


def test_a_new_rate_reaches_an_agent_of_your_own(tmp_path):
    run = trainer(CARTPOLE, Unscheduled(**vars(small_dqn(lr=0.01))), total_steps=99)
    run.train(30), run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, algorithm=Unscheduled(**vars(small_dqn(lr=0.5))))
    assert resumed.train(10)["lr"] == 0.5


@every_agent
@pytest.mark.parametrize("change", ["num_envs", "size"])
def test_another_size_keeps_the_weights_the_optimiser_and_what_it_can_of_the_replay(name, change, tmp_path):
    before = saved(name, tmp_path)
    size = {"rollout_steps": 12} if name == "ppo" else {"capacity": 24}
    with pytest.warns(hl.HotloopWarning, match="goes on with its weights.*(keeps|dropped)"):
        run = hl.Trainer.load(tmp_path, **({"num_envs": 6} if change == "num_envs" else {"changes": size}))

    def learned(agent):
        return {key: x for key, x in agent.state_dict().items() if key.startswith("controller") or "optimizer" in key}

    assert_same(learned(run.agent), learned(before.agent))
    if name != "ppo":

        def rows(agent):
            data = hl.OfflineDataset.from_replay(agent.replay, action_space=run.policy.action_space).transitions()
            return set(map(tuple, torch.cat([data.obs, data.reward[:, None], data.next_obs], 1).tolist()))

        assert rows(run.agent) <= rows(before.agent) and len(rows(run.agent)) >= (40 if change == "num_envs" else 12)
    run.train()
    assert run.steps >= 200 and run.updates > before.updates


def keyed(order):
    parts = {"near": Box(-1, 1, (2,)), "far": Box(-9, 9, (2,)), "kind": Discrete(3)}
    return partial(Anything, Dict([(key, parts[key]) for key in order]), Dict(x=Box(-1, 1, (1,)), y=Box(2, 3, (1,))))


def test_keys_in_another_order_are_matched_by_name(tmp_path):
    run = trainer(keyed(["near", "far", "kind"]), small_ppo(), num_envs=2, total_steps=80)
    run.train(40), run.save(tmp_path)
    other, obs = keyed(["kind", "far", "near"]), {"far": [5, -5], "near": [0.5, 0], "kind": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hl.HotloopWarning)
        resumed = hl.Trainer.load(tmp_path, other)
    for loaded in (resumed, trainer(other, small_ppo(), start_from=tmp_path)):
        assert loaded.policy.act(obs) == run.policy.act(obs) and loaded.policy.value(obs) == run.policy.value(obs)
        loaded.train(40 if loaded is resumed else 64)


def test_an_eval_env_is_restored_or_asked_for(tmp_path):
    saved("dqn", tmp_path / "by id", eval_env="CartPole-v1")
    assert hl.Trainer.load(tmp_path / "by id")._options()["eval_env"] == "CartPole-v1"
    short = partial(gym.make, "CartPole-v1", max_episode_steps=2)
    saved("dqn", tmp_path / "periodic", eval_env=short, eval_every=16)
    with pytest.raises(CheckpointError, match="eval_env="):
        hl.Trainer.load(tmp_path / "periodic")
    assert hl.Trainer.load(tmp_path / "periodic", eval_env=short).train(16)["eval_return"] == 2
    saved("dqn", tmp_path / "on request", eval_env=short)
    with pytest.raises(EnvError, match="eval_env="):
        hl.Trainer.load(tmp_path / "on request").evaluate(1)


@pytest.mark.parametrize("run_dir", [None, "new"])
def test_loading_into_another_task_leaves_the_source_alone_and_has_its_own_best(tmp_path, run_dir):
    options = {"eval_every": 18, "checkpoint_every": 18, "total_steps": 72, "eval_episodes": 1}
    with trainer(partial(Counter, 9), small_dqn(), run_dir=tmp_path / "run", **options) as run:
        run.train(36)
    source = files_in(tmp_path / "run")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folder = {"run_dir": tmp_path / run_dir} if run_dir else {}
        hl.Trainer.load(tmp_path / "run", partial(Counter, 3), **folder).train()
    assert files_in(tmp_path / "run") == source and bool(caught) == (run_dir is None)
    assert {"best", "checkpoint"} <= {entry.name for entry in (tmp_path / (run_dir or "run-2")).iterdir()}


def test_a_run_that_is_given_its_own_factory_again_goes_on_in_its_folder(tmp_path):
    trainer(lambda: Counter(9), small_dqn(), run_dir=tmp_path, checkpoint_every=18, total_steps=72).train(36)
    hl.Trainer.load(tmp_path, partial(Counter, length=9)).train()
    assert hl.load_metrics(tmp_path)["steps"][-1] == 72


@every_agent
def test_starting_from_saved_weights(name, tmp_path):
    env, small = AGENTS[name]
    source = saved(name, tmp_path / "run/checkpoint", run_dir=tmp_path / "run", eval_every=48, eval_episodes=1)
    source.close()
    before, weights = files_in(tmp_path / "run"), snapshot(source.agent.controller)
    for start in (source.policy, tmp_path / "run/best", tmp_path / "run"):
        run = trainer(env.removeprefix("hotloop/"), small(), num_envs=4, start_from=start, run_dir=tmp_path / "new")
        started = snapshot(run.agent.controller)  # a flow policy adds a challenger
        assert_same({key: started[key] for key in weights}, weights)
        for attribute, target in run.agent.named_children():
            original = {"target": "network" if name == "dqn" else "critics"}.get(
                attribute, attribute.removeprefix("target_")
            )
            if attribute.startswith("target"):
                assert_same(list(target.parameters()), list(getattr(run.agent.controller, original).parameters()))
    assert run.train(32)["steps"] == 32 and run.updates
    assert_same(snapshot(source.agent.controller), weights)
    assert files_in(tmp_path / "run") == before


def test_starting_takes_the_saved_shapes_and_names_what_does_not_fit(tmp_path):
    saved("dqn", tmp_path / "run/checkpoint")
    assert trainer(CARTPOLE, hl.DQN(), start_from=tmp_path / "run").agent.settings.hidden == (16,)
    for env, algorithm, options, error, cause in [
        (CARTPOLE, hl.DQN(hidden=(8,)), {}, SettingError, "Leave hidden out"),
        (CARTPOLE, small_ppo(), {}, CheckpointError, "trained with DQN"),
        ("hotloop/Acrobot-v1", hl.DQN(), {}, SpaceError, "observation_space"),
        (CARTPOLE, hl.DQN(), {"run_dir": tmp_path / "run"}, SettingError, "write over its source"),
    ]:
        with pytest.raises(error, match=cause):
            trainer(env, algorithm, start_from=tmp_path / "run", **options)


def test_a_policys_options_are_saved_and_pickled(tmp_path):
    run = trainer(None, small_fmq(chunk=3), dataset=random_play())
    run.pretrain(3)
    policy = run.policy.with_options(search=hl.flow.BeamSearch(beam=2), execute=2, seed=5)
    policy.save(tmp_path)
    copies = [hl.load_policy(tmp_path, device="cpu"), pickle.loads(pickle.dumps(policy))]
    actions = [[each.act([1.0, 0.0, t]).item() for t in range(5)] for each in (policy, *copies, run.policy)]
    assert actions[0] == actions[1] == actions[2] != actions[3]
    with pytest.raises(CheckpointError, match=r"dataset alone.*--env"):
        copies[0].task.saved_env()
    policy.with_options(reward=lambda obs, action: action.flatten(1).sum(1)).save(tmp_path)
    with pytest.raises(CheckpointError, match="reward="):
        hl.load_policy(tmp_path)


@every_agent
def test_a_policy_is_pickled_with_its_memory(name):
    env, small = AGENTS[name]
    memory = {"recurrent": True} if name == "ppo" else {"frame_stack": 2} if name in ("dqn", "sac") else {}
    policy = trainer(env, small(**memory), num_envs=4).policy.with_options(deterministic=False)
    obs = np.ones(policy.observation_space.shape)
    policy.act(obs)
    other = pickle.loads(pickle.dumps(policy))
    assert [policy.act(obs * t).tolist() for t in range(4)] == [other.act(obs * t).tolist() for t in range(4)]


class WithTorchOptimizer(DQNAgent):
    def __init__(self, *args):
        super().__init__(*args)
        self.extra = torch.nn.Parameter(torch.ones(3))
        self.own = torch.optim.Adam([self.extra], 0.1)

    def update(self):
        self.own.zero_grad()
        (torch.nn.functional.dropout(self.extra, 0.5) ** 2).sum().backward()
        self.own.step()
        return super().update()


def test_torch_optimisers_dropout_and_a_wrappers_statistics_resume_exactly(tmp_path):
    settings = type("Own", (hl.DQN,), {"build": lambda self, *args: WithTorchOptimizer(self, *args)})
    algorithm, env = settings(**vars(small_dqn())), lambda: gym.wrappers.NormalizeReward(savable_cartpole())
    run = trainer(env, algorithm, total_steps=90, capture=False)
    run.train(45), run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, env, algorithm=algorithm)
    run.train(), resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())


def test_a_wrapper_that_standardises_observations_is_warned_of():
    with pytest.warns(hl.HotloopWarning, match="NormalizeObservation.*saved policy does not hold"):
        trainer(gym.wrappers.NormalizeObservation(Counter()), small_dqn())


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_for_bit(tmp_path):
    run = saved("dqn", tmp_path, compile=True)
    resumed = hl.Trainer.load(tmp_path)
    run.train(), resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())


class Maze(Counter):
    def __init__(self, map_file="a/easy.map", goal=(1, 1), log_dir="here"):
        super().__init__()
        self.map_file, self.goal, self.log_dir = map_file, list(goal), log_dir


@pytest.mark.parametrize(
    ("arguments", "is_other"),
    [({"map_file": "a/hard.map"}, True), ({"goal": (9, 1)}, True), ({"map_file": "b/easy.map", "log_dir": "b"}, False)],
)
def test_a_task_is_told_by_its_files_and_lists_but_not_by_their_folders(arguments, is_other, tmp_path):
    trainer(Maze, small_dqn(), run_dir=tmp_path / "run", checkpoint_every=24, total_steps=30).train(24)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        hl.Trainer.load(tmp_path / "run", partial(Maze, **arguments)).train()
    assert (tmp_path / "run-2").exists() == is_other


def test_saved_weights_keep_their_units_and_their_inputs():
    source = trainer(CARTPOLE, small_dqn(reward_scale=0.01)).policy
    assert trainer(CARTPOLE, small_dqn(), start_from=source).policy.value([0.1] * 4) == source.value([0.1] * 4)
    with pytest.raises(SettingError, match="Leave hidden out"):
        trainer(PENDULUM, hl.SAC(hidden=(256, 256)), start_from=trainer(PENDULUM, small_sac()).policy)
    env = keyed(["near", "far", "kind"])
    with pytest.raises(SettingError, match="actor_keys"):
        trainer(env, small_ppo(actor_keys=("far",)), start_from=trainer(env, small_ppo(actor_keys=("near",))).policy)
    (flash := trainer(PENDULUM, small_sac(recipe="flash"))).train(30)
    (tuned := trainer(PENDULUM, small_sac(recipe="flash"), start_from=flash.policy)).train(1)
    assert tuned.agent.controller.reward_divisor == pytest.approx(flash.agent.controller.reward_divisor.item())
