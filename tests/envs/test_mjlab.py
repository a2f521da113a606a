"""The mjlab adapter, on a stand-in. test_real_mjlab.py has the real package."""

import random
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from mjlab_stand_in import LIMIT, ManagerBasedRlEnv, OlderObservations, box, config, install
from torch.utils._python_dispatch import TorchDispatchMode
from toys import assert_same, small_ppo, small_sac, trainer

import hotloop as hl
from hotloop import cli
from hotloop.envs import make_env
from hotloop.errors import DeviceError, EnvError, SettingError
from hotloop.trees import tree_map

ACTIONS = torch.tensor([[2.0], [0.5]])  # the first robot falls at step 2, and the second runs out of time
TASK = "Mjlab-Walk"

ppo = partial(small_ppo, actor_keys=("actor",))


@pytest.fixture
def tasks(monkeypatch):
    registered = {TASK: partial(config, seed=42), "Trot": config}
    install(monkeypatch, registered)
    return registered


def play(env, seed=0, steps=10):
    """From the very start of each episode, which is not where training begins."""
    env.reset(seed)
    env.simulator.episode_length_buf.zero_()
    return tree_map(lambda *x: torch.stack(x), *[tree_map(torch.clone, env.step(ACTIONS)) for _ in range(steps)])


def adapted(**changes):
    return make_env(ManagerBasedRlEnv(config(**changes)), device="cpu")


def global_generators():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def test_groups_keep_their_order_and_nesting_and_actions_are_unbounded():
    env = adapted()
    assert list(env.observation_space["critic"]) == ["noise", "mass"] and env.observation_space["actor"].shape == (2,)
    assert env.action_space == gym.spaces.Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize("auto_reset", [True, False])
def test_final_observations_are_true_and_a_reset_leaves_the_other_robots_alone(auto_reset):
    env = adapted(auto_reset=auto_reset)
    o = play(env)
    assert o.next_obs["actor"][:, 0].tolist() == [[0, 2], [2, 4]] * 5
    assert o.obs["actor"][:, 0].tolist() == [[0, 2], [0, 0]] * 5
    assert o.next_obs["actor"][:, 1].tolist() == [[0, 0.5], [0.5, 1], [1, 1.5], [1.5, 2], [2, 2.5]] * 2
    assert o.terminated.T.tolist() == [[False, True] * 5, [False] * 10]
    assert o.truncated.T.tolist() == [[False] * 10, ([False] * 4 + [True]) * 2]
    assert o.reward.tolist() == [[2, 0.5]] * 10 and o.valid.all()
    has_new_noise = (o.obs["critic"]["noise"] != o.next_obs["critic"]["noise"]).any(2)
    assert_same(has_new_noise, o.terminated | o.truncated)
    assert env.simulator.cfg.auto_reset is auto_reset


def test_the_limit_of_a_finite_horizon_is_a_termination():
    assert play(adapted(is_finite_horizon=True)).terminated[:, 1].tolist() == ([False] * 4 + [True]) * 2


def test_an_older_mjlab_resets_itself_and_is_named():
    def older(**changes):
        return make_env(ManagerBasedRlEnv(config(**changes), observations=OlderObservations), device="cpu")

    with pytest.warns(hl.HotloopWarning, match=r"mjlab before version 1\.6 gives no final observation") as caught:
        o = play(older())
    assert len(caught) == 1
    assert o.next_obs["actor"][:5, 1].tolist() == [[0, 0.5], [0.5, 1], [1, 1.5], [1.5, 2], [1.5, 2]]
    assert play(older(is_finite_horizon=True)).terminated[4, 1]  # with no warning, since nothing bootstraps


def test_the_seed_decides_and_the_global_generators_stay():
    env = adapted()
    before = global_generators()
    first = play(env)
    assert global_generators() == before
    torch.rand(1), np.random.rand(), random.random()
    assert_same(play(env), first)
    noise = first.next_obs["critic"]["noise"]
    assert (play(env, seed=1).next_obs["critic"]["noise"] != noise).all() and (noise[0] != noise[1]).all()


def test_only_training_on_an_endless_task_staggers_the_time_limits():
    def ages(is_evaluated=False, **changes):
        env = adapted(num_envs=100, **changes)
        env.is_evaluated = is_evaluated
        env.reset(0)
        return env.simulator.episode_length_buf.unique().tolist()

    assert ages() == list(range(LIMIT))
    assert ages(is_evaluated=True) == ages(is_finite_horizon=True) == [0]


def test_the_simulator_keeps_none_of_the_callers_tensors_and_no_inference_tensor():
    env, action = adapted(), ACTIONS.clone()
    env.reset(0)
    with torch.inference_mode():
        outcome = env.step(action)
    action.zero_()
    assert_same(env.simulator.action, ACTIONS)
    env.simulator.reset()  # which changes the history in place
    assert outcome.next_obs["actor"].tolist() == [[0, 2], [0, 0.5]]


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(name in str(func) for name in ("nonzero", "_local_scalar_dense", "masked_select"))
        return func(*args, **kwargs or {})


def test_a_step_waits_for_the_device_once_more_than_mjlabs_own():
    env, bare = adapted(is_finite_horizon=True), ManagerBasedRlEnv(config())
    env.reset(0), bare.reset()
    counts = []
    for stepped in (env, bare):
        with HostReads() as reads:
            for _ in range(10):
                stepped.step(ACTIONS)
        counts.append(reads.count)
    assert counts[0] == counts[1] + 10


def test_info_joins_the_steps_log_to_the_resets_and_counts_no_reset_as_a_step():
    env = adapted()
    play(env, steps=LIMIT)  # in which the other robot has been reset twice
    log = env.info["log"]
    assert log["Metrics/speed"] == 1.25 and log["Episode_Reward/walk"] == 2.5
    assert log["Metrics/twist/updates"] == 1 + LIMIT
    env.step(torch.zeros(2, 1))
    assert list(env.info["log"]) == ["Metrics/speed"]


def test_a_trainer_logs_mjlabs_terms_calls_its_methods_and_closes_it_once():
    simulator = ManagerBasedRlEnv(config(num_envs=4))
    with trainer(simulator, small_ppo(actor_keys=("actor",), critic_keys=("critic",)), log_info=("log",)) as run:
        row = run.train(64)
        assert run.call("set_mass", 3) == ["set"] and (simulator.mass == 3).all()
        assert run.call("common_step_counter") == [16]
        with pytest.raises(EnvError, match="Did you mean 'set_mass'"):
            run.call("set_mas", 3)
    run.close()
    logged = {"Metrics/speed", "Metrics/twist/updates", "Episode_Reward/walk", "Curriculum/episodes"}
    assert {name for name in row if "info/" in name} == {f"info/log/{name}" for name in logged}
    assert simulator.times_closed == 1 and run.updates > 0


def test_bounds_that_the_user_sets_let_sac_train():
    simulator = ManagerBasedRlEnv(config())
    simulator.single_action_space = box(1, bound=0.25)
    run = trainer(simulator, small_sac())
    run.train(64)
    assert run.updates > 0 and simulator.action.abs().max() <= 0.25


@pytest.mark.parametrize("by_trainer", [True, False])
def test_evaluating_in_the_one_simulator_plays_whole_episodes_and_leaves_its_curriculum(by_trainer):
    simulator = ManagerBasedRlEnv(config(num_envs=4))
    run, curriculum = trainer(simulator, ppo()), simulator.curriculum_manager
    assert curriculum.episodes_judged == 4  # the first reset sets the first stage
    run.train(32)
    judged = curriculum.episodes_judged
    score = run.evaluate(8) if by_trainer else hl.evaluate(run.policy, simulator, 8)
    assert score.lengths.tolist() == [LIMIT] * 8
    assert (simulator.common_step_counter, curriculum.episodes_judged, simulator.times_closed) == (8, judged, 0)
    episodes = run.train(32)["episodes"]
    assert (simulator.common_step_counter, curriculum.episodes_judged) == (16, judged + episodes) and episodes


def test_a_resumed_run_goes_on_with_the_curriculum(tasks, tmp_path):
    run = trainer(TASK, ppo(), num_envs=4)
    run.train(32)
    run.save(tmp_path / "run")
    with pytest.warns(hl.HotloopWarning, match="their episodes restart"):
        resumed = hl.Trainer.load(tmp_path / "run", progress=False)
    assert resumed.call("common_step_counter") == [8]
    assert_same(resumed.call("mass"), run.call("mass"))
    run.close()
    run.save(tmp_path / "closed")
    with pytest.warns(hl.HotloopWarning, match="episodes restart"):
        assert hl.Trainer.load(tmp_path / "closed", num_envs=2, progress=False).call("common_step_counter") == [8]


def test_an_actor_that_sees_the_critics_group_is_warned_of(tasks):
    with pytest.warns(hl.HotloopWarning, match="Give actor_keys and critic_keys"):
        trainer(TASK, small_ppo())


def test_check_env_takes_an_id(tasks):
    with pytest.warns(hl.HotloopWarning, match="unbounded"):
        hl.check_env(TASK)


def test_the_trainers_seed_decides_the_robots_that_an_id_builds(tasks, capsys):
    before = global_generators()
    first, again, other = (trainer(TASK, ppo(), num_envs=3, seed=seed).call("mass")[0] for seed in (1, 1, 2))
    assert first.shape == (3, 1) and torch.equal(first, again) and (first != other).all()
    assert global_generators() == before and not capsys.readouterr().out


def test_an_id_is_evaluated_in_a_second_batch_with_a_robot_for_each_episode(tasks, monkeypatch):
    closed = []
    monkeypatch.setattr(ManagerBasedRlEnv, "close", lambda env: closed.append(env.num_envs))
    run = trainer(TASK, ppo(), num_envs=4)
    assert run.evaluate(7).lengths.tolist() == [LIMIT] * 7 and closed == [7]
    make_env(TASK, device="cpu").close()  # which builds nothing
    assert closed == [7]


def test_an_id_may_name_the_package_or_a_module_that_registers_it(tasks, tmp_path, monkeypatch):
    assert make_env("mjlab:Trot", 3, "cpu").reset(0)[0]["actor"].shape == (3, 2)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "the_tasks", tasks)
    (tmp_path / "my_hopping.py").write_text("import the_tasks\nthe_tasks['Mjlab-Hop'] = the_tasks['Trot']")
    assert make_env("my_hopping:Mjlab-Hop", 5, "cpu").reset(0)[0]["actor"].shape == (5, 2)
    del sys.modules["my_hopping"]


def test_the_command_line_trains_and_evaluates_an_id(tasks, tmp_path, capsys):
    flags = "--preset rsl_rl --num-envs 4 --hidden 8 --actor-keys actor --steps 96 --log-info log --episodes 0"
    cli.main(["train", "ppo", TASK, *flags.split(), "--run-dir", str(tmp_path / "run")])
    assert "info/log/Episode_Reward/walk" in hl.load_metrics(tmp_path / "run")
    cli.main(["eval", str(tmp_path / "run"), "--episodes", "3"])
    assert f"over 3 episodes, length {LIMIT}" in capsys.readouterr().out


def test_bad_ids_name_their_cause(tasks, monkeypatch):
    with pytest.raises(EnvError, match=r"no task 'mjlab-wolk'\. The nearest ids are Mjlab-Walk"):
        make_env("mjlab-wolk", device="cpu")
    with pytest.raises(EnvError, match="no module 'no_such_tasks'"):
        make_env(f"no_such_tasks:{TASK}", device="cpu")
    with pytest.raises(SettingError, match="at most 1,048,576"):
        make_env(TASK, 10**9, "cpu")
    monkeypatch.setattr(ManagerBasedRlEnv, "__init__", lambda *_, device: open(""))  # noqa: PTH123, SIM115
    with pytest.raises(EnvError, match=r"cannot build 'Mjlab-Walk': FileNotFoundError.*motion file"):
        trainer(TASK, ppo())
    monkeypatch.setitem(sys.modules, "mjlab.tasks.registry", None)
    with pytest.raises(EnvError, match="pip install mjlab"):
        make_env(TASK, device="cpu")


def test_other_ways_to_give_it_are_refused_with_a_remedy():
    simulator = ManagerBasedRlEnv(config())
    with pytest.raises(EnvError, match="ManagerBasedRlEnv that is inside"):
        make_env(type("RslRlVecEnvWrapper", (), {"__module__": "mjlab.rl"})(), device="cpu")
    with pytest.raises(EnvError, match=r"not a ManagerBasedRlEnv\. Pass .* itself"):
        make_env(lambda: simulator, device="cpu")
    with pytest.raises(SettingError, match="holds 2"):
        make_env(simulator, 4096, "cpu")
    with pytest.raises(DeviceError, match="on cpu, not meta"):
        make_env(simulator, device="meta")
