"""An environment's arguments and wrappers from Python. Counter pays 1 a step, so a return shows which were in force."""

import copy
import pickle
import tomllib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, TimeLimit, TransformReward
from toys import Counter, assert_same, small_dqn, trainer

import hotloop as hl
from hotloop.errors import CheckpointError, EnvError, SettingError

ID, OTHER = "SetUpCounter-v0", "OtherSetUpCounter-v0"
HALVED = "ClipReward(max_reward=0.5)"


@pytest.fixture(autouse=True)
def registered():
    for name in (ID, OTHER):
        gym.register(name, lambda length=3, terminates=False, scene=None: Counter(length, terminates))
    yield
    del gym.registry[ID], gym.registry[OTHER]


def doubled(env):
    return TransformReward(env, lambda reward: 2 * reward)


def run_of(env=ID, **options):
    return trainer(env, small_dqn(), capture=False, **{"env_kwargs": {"length": 6}, "wrappers": [HALVED]} | options)


@pytest.mark.parametrize("env", [ID, Counter])
def test_training_evaluating_and_recording_all_get_them(env, tmp_path):
    run = run_of(env, num_envs=2)
    assert run.train(12)["episode_return"] == 3 == run.evaluate(1).mean_return
    run.policy.save(tmp_path)
    for policy in (run.policy, hl.load_policy(tmp_path), pickle.loads(pickle.dumps(run.policy))):
        assert hl.evaluate(policy, env, 1).mean_return == 3 == hl.record(policy, env, 1).episode_returns[0]
    assert run.evaluate(1, policy=trainer(ID, small_dqn()).policy).mean_return == 3


@pytest.mark.parametrize(
    ("env", "changes", "expected"),
    [
        (None, {"env_kwargs": {"terminates": True}}, 3),
        (None, {"env_kwargs": {"length": 8}}, 4),
        (None, {"env_kwargs": {}}, 1.5),
        (None, {"wrappers": ()}, 6),
        (None, {"wrappers": [doubled]}, 12),
        (OTHER, {}, 3),
        (OTHER, {"env_kwargs": {"terminates": True}}, 1.5),
        (Counter, {}, 3),
    ],
)
def test_evaluation_has_the_trainings_unless_it_is_given_its_own(env, changes, expected):
    own = {f"eval_{name}": value for name, value in changes.items()}
    run = run_of(eval_env=env, eval_every=6, eval_episodes=1, **own)
    row = run.train(6)
    assert (row["episode_return"], row["eval_return"]) == (3, expected)
    assert hl.evaluate(run.policy, env or ID, 1, **changes).mean_return == expected
    assert run_of().evaluate(1, env=env, **changes).mean_return == expected


def test_an_environment_that_is_built_already_is_never_silently_taken_for_the_runs(tmp_path):
    (run := run_of()).save(tmp_path)
    for use in (partial(hl.evaluate, run.policy), partial(hl.Trainer.load, tmp_path)):
        with pytest.warns(hl.HotloopWarning, match=r"length=6 and the wrappers ClipReward.*built already"):
            use(Counter())
    assert hl.evaluate(run.policy, Counter(), 1, env_kwargs={}, wrappers=()).mean_return == 3
    with pytest.raises(SettingError, match="built already"):
        run_of(Counter())
    assert hl.Learner.load(tmp_path).steps == 0


def test_a_run_resumes_exactly_and_classes_are_recorded_by_name(tmp_path):
    wrappers = [partial(TimeLimit, max_episode_steps=4)]
    run = run_of(env_kwargs={"length": np.int64(6)}, wrappers=wrappers, eval_wrappers=[HALVED], total_steps=48)
    run.train(24), run.save(tmp_path)
    resumed = hl.Trainer.load(tmp_path, run_dir=tmp_path / "run")
    run.train(), resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())
    record = tomllib.loads((tmp_path / "run/run.toml").read_text())
    assert (record["env_kwargs"], record["wrappers"]) == ({"length": 6}, ["TimeLimit(max_episode_steps=4)"])
    assert resumed.evaluate(1).mean_return == 3


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ({"wrappers": [HALVED, lambda env: env]}, f"wrappers=['{HALVED}', ...]"),
        ({"wrappers": ["gymnasium:Wrapper", HALVED]}, f"wrappers=['gymnasium:Wrapper', '{HALVED}']"),
        ({"env_kwargs": {"length": 6, "scene": np.ones(1)}}, "env_kwargs={'scene': ...}"),
        ({"env_kwargs": {"length": 6, "scene": ["a/b"]}}, "env_kwargs={'scene': ['a/b']}"),
    ],
)
@pytest.mark.filterwarnings("ignore:This run will not repeat")
def test_objects_code_and_paths_are_asked_for_again(options, asked, tmp_path):
    (run := run_of(**options)).save(tmp_path / "run")
    assert hl.evaluate(copy.deepcopy(run.policy), ID, 1).mean_return == 3
    pickle.dumps(run.policy)
    hl.load_policy(tmp_path / "run").save(tmp_path / "policy")
    policy = hl.load_policy(tmp_path / "policy")
    for use in (partial(hl.Trainer.load, tmp_path / "run"), partial(hl.evaluate, policy, ID)):
        with pytest.raises(CheckpointError) as refusal:
            use()
        assert str(refusal.value).endswith(asked)
    again = {name: x if name == "wrappers" else {"scene": x["scene"]} for name, x in options.items()}
    assert hl.Trainer.load(tmp_path / "run", **again).evaluate(1).mean_return == 3
    assert hl.evaluate(policy, ID, 1, **again).mean_return == 3


def test_the_evaluations_own_code_is_asked_for_when_it_is_needed(tmp_path):
    run_of(eval_wrappers=[lambda env: doubled(env)]).save(tmp_path)
    (loaded := hl.Trainer.load(tmp_path)).save(tmp_path)
    for use in (loaded.evaluate, partial(hl.Trainer.load, tmp_path, eval_every=5)):
        with pytest.raises(CheckpointError, match=r"eval_wrappers=\[\.\.\.\]"):
            use()
    assert hl.Trainer.load(tmp_path, eval_wrappers=[doubled]).evaluate(1).mean_return == 12
    assert hl.Trainer.load(tmp_path, eval_env=None).evaluate(1).mean_return == 3


@pytest.mark.parametrize(
    ("changes", "is_other"),
    [({"env_kwargs": {"length": 6}}, False), ({"env_kwargs": {"length": 7}}, True), ({"wrappers": ()}, True)],
)
@pytest.mark.filterwarnings("ignore:This (is another task|run will not repeat)")
def test_another_setup_is_another_task(changes, is_other, tmp_path):
    run_of(run_dir=tmp_path / "run", checkpoint_every=6).train(6)
    hl.Trainer.load(tmp_path / "run", **changes).train(6)
    assert (tmp_path / "run-2").exists() == is_other


def test_an_environment_cannot_change_what_its_siblings_are_given():
    def greedy(lengths):
        return Counter(lengths.pop())

    run = trainer(greedy, small_dqn(), env_kwargs={"lengths": [5, 2]}, num_envs=3)
    assert [env.length for env in run.env.envs] == [2, 2, 2] and run.evaluate(1).mean_return == 2


def test_a_limit_that_can_never_be_reached_is_warned_of():
    with pytest.warns(hl.HotloopWarning, match="cut after 500 steps already"):
        trainer("CartPole-v1", small_dqn(), wrappers=["TimeLimit(1000)"])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"wrappers": HALVED}, SettingError, "wrappers must be a list"),
        ({"wrappers": [ClipReward(Counter(), 0, 1)]}, SettingError, "wrappers must be a list"),
        ({"eval_env_kwargs": [("length", 3)]}, SettingError, "eval_env_kwargs must be a dict"),
        ({"wrappers": [HALVED, lambda env: 1 / 0]}, EnvError, "wrapper number 2, <lambda>, fails.*ZeroDivision"),
        ({"eval_every": 5, "eval_wrappers": ["TimeLimit"]}, EnvError, "wrapper TimeLimit fails"),
    ],
)
def test_bad_input_is_named_as_the_trainer_is_built(options, error, cause):
    with pytest.raises(error, match=cause):
        run_of(**options)


def test_atari_takes_a_protocol_and_no_wrappers():
    pytest.importorskip("ale_py")
    with trainer("ALE/Pong-v5", small_dqn(), env_kwargs={"protocol": "cleanrl"}) as run:
        assert run.env.protocol == "cleanrl"
        with pytest.raises(SettingError, match=r"no argument 'frameskip'\. It has protocol\."):
            run.evaluate(env_kwargs={"frameskip": 1})
        with pytest.raises(SettingError, match="one batch"):
            run.evaluate(wrappers=[HALVED])


def test_doom_takes_its_own_arguments():
    pytest.importorskip("vizdoom")
    with trainer(
        "VizdoomBasic-v1", hl.PPO(rollout_steps=2, minibatch_size=2), num_envs=1, env_kwargs={"button_groups": (2, 1)}
    ) as run:
        assert [space.n for space in run.env.action_space] == [3, 2]


def test_another_ids_own_arguments_win_over_those_of_training(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Lunar-v0", gym.spec("Pendulum-v1").entry_point, kwargs={"g": 1.6})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    task = trainer("Pendulum-v1", hl.PPO(), env_kwargs={"g": 3.7, "max_episode_steps": 5}).policy.task
    assert task.recipe("Lunar-v0").setup.kwargs == {"max_episode_steps": 5}
    assert task.recipe("Pendulum-v1").setup.kwargs["g"] == 3.7


def test_a_reward_normaliser_that_hides_the_true_returns_is_warned_of():
    with pytest.warns(hl.HotloopWarning, match="hides the true rewards"):
        trainer("CartPole-v1", hl.DQN(), wrappers=["NormalizeReward"])
    score = trainer("CartPole-v1", hl.DQN(), wrappers=["RecordEpisodeStatistics", "NormalizeReward"]).evaluate(2)
    assert score.returns.tolist() == score.lengths.tolist()
