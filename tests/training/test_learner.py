"""The learner in the foreground: against a trainer, and against steps whose stored form is known."""

import runpy
import signal
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from own_loops import CASES, Goals, Loop, learner, pendulum, started
from toys import (
    MIXED_ACTIONS,
    NESTED,
    VECTOR,
    Anything,
    assert_same,
    random_play,
    small_dqn,
    small_fmq,
    small_sac,
    snapshot,
    trainer,
)

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision
from hotloop.errors import DatasetError, FieldError, NonFiniteError, SettingError, SpaceError
from hotloop.nets.frames import push_frame
from hotloop.trees import tree_map

LINE = Anything(VECTOR, Box(0, 100, (1,)))


@pytest.mark.parametrize("name", CASES)
def test_the_same_steps_give_a_trainers_weights_replay_and_log(name):
    rows, wanted_rows = [], []
    loop, run = started(name, log_every=30, on_log=rows.append)
    loop.run(run, 60)
    dataset = random_play() if name == "fmq" else None
    wanted = trainer(*CASES[name], dataset=dataset, total_steps=60, log_every=30, on_log=wanted_rows.append)
    if dataset:
        wanted.pretrain(6)
    wanted.train()
    assert run.updates == wanted.updates >= 10 and run.steps == 60
    assert_same(run.agent.state_dict(), wanted.agent.state_dict())
    assert rows[-1].pop("takeover_rate") == 0
    assert rows[-1] | {"steps_per_second": 0} == wanted_rows[-1] | {"steps_per_second": 0}


def test_an_algorithm_of_ones_own_learns_and_loads(tmp_path):
    td3 = runpy.run_path(Path(__file__).parents[2] / "examples/td3.py")["TD3"](hidden=(8,), learning_starts=10)
    run, wanted = Loop(pendulum()).run(learner(pendulum(), td3), 30), trainer(pendulum, td3)
    wanted.train(30)
    run.save(tmp_path)
    assert_same(hl.Learner.load(tmp_path, algorithm=td3).agent.state_dict(), wanted.agent.state_dict())


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_is_saved_in_mid_episode_goes_on_exactly(name, tmp_path):
    unbroken_loop, unbroken = started(name)
    unbroken_loop.run(unbroken, 40)
    loop, first = started(name)
    loop.run(first, 28).close()
    first.save(tmp_path)
    resumed = loop.run(hl.Learner.load(tmp_path, algorithm=CASES[name][1] if name == "hindsight" else None), 12)
    assert (resumed.steps, resumed.updates) == (40, unbroken.updates)
    assert_same(loop.actions, unbroken_loop.actions)
    assert_same(resumed.agent.state_dict(), unbroken.agent.state_dict())
    assert_same(hl.load_policy(tmp_path, device="cpu").controller.state_dict(), first.policy.controller.state_dict())


class Planner(Controller):
    """It plans to play its observation, and then the two next numbers."""

    plan_steps = 3

    def initial_carry(self, n):
        return {"next": torch.zeros(n, 1), "left": torch.zeros(n, dtype=torch.int64)}

    def act(self, obs, carry, first, generator, explore, legal=None):
        renewed = self.needs_plan(carry, first)
        planned = {"next": torch.where(renewed[:, None], obs / 50 - 1, carry["next"])}
        return self.follow_plan(planned | {"left": torch.where(renewed, 3, carry["left"])})

    def needs_plan(self, carry, first):
        return first | (carry["left"] == 0)

    def follow_plan(self, carry, obs=None):
        return Decision(carry["next"], {"next": carry["next"] + 1 / 50, "left": carry["left"] - 1})

    def value(self, obs, carry, first, legal=None):
        raise NotImplementedError


class Historian(Controller):
    """Its action is the sum of its last three observations."""

    def initial_carry(self, n):
        return torch.zeros(n, 3, 1)

    def act(self, obs, carry, first, generator, explore, legal=None):
        carry = push_frame(carry, obs, first)
        return Decision(carry.sum(1) / 50 - 1, carry)

    value = Planner.value


class Idle(Planner):
    plan_steps, initial_carry = 1, Controller.initial_carry

    def act(self, obs, carry, first, generator, explore, legal=None):
        return Decision({"gear": first.long(), "grid": torch.zeros(1, 4).long(), "hands": (torch.zeros(1, 2),) * 2})


class Scribe(Agent):
    """It notes what it is told."""

    off_policy = True

    def __init__(self, controller):
        super().__init__()
        self.controller, self.steps, self.interruptions = controller, [], []

    def observe(self, step):
        self.steps.append(tree_map(torch.clone, step))

    def interrupt(self):
        self.interruptions.append(len(self.steps))

    def due(self, clock):
        return ()


@dataclass
class Noting:
    kind: type

    def controller(self, spec):
        return self.kind()

    def build(self, spec, run):
        return Scribe(self.kind())


def noting(kind, env=LINE, **options):
    return learner(env, Noting(kind), capture=False, **options)


def own_step(run, obs, next_obs, ends=False, **options):
    action = run.act([obs])
    run.add([obs], action, 0, [next_obs], False, ends, **options)
    return round(float(action[0]))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("asks", [False, True])
def test_a_takeover_ends_the_pending_chunk_and_the_agent_learns_who_drove(asks, background):
    with noting(Planner, background=background) as run:
        assert own_step(run, 10, 20) == 10
        if asks:
            assert run.act([20]) == pytest.approx(11)
        run.add([20], [75], 0, [30], False, False)
        assert [own_step(run, obs, obs + 10) for obs in (30, 40, 50, 60)] == [30, 31, 32, 60]
    assert [bool(step.extras["takeover"]) for step in run.agent.steps] == [False, True, False, False, False, False]
    assert run.agent.steps[1].action == 0.5 and not run.agent.interruptions


def test_an_action_that_was_only_rounded_or_limited_keeps_the_chunk():
    run = noting(Planner)
    run.add([10], run.act([10]).astype(float) + 1e-3, 0, [20], False, False)
    run.add([20], run.act([20]) / 2, 0, [30], False, False, takeover=False)
    assert own_step(run, 30, 40) == 12
    assert own_step(run, 40, 50, takeover=True) == 40 and own_step(run, 50, 60) == 50


def test_a_history_sees_each_observation_once_whoever_drives_and_however_often_it_is_asked():
    run = noting(Historian)
    run.add([1], [0], 0, [2], False, False)
    assert [float(run.act([2])[0]) for _ in range(3)] == pytest.approx([1 + 1 + 2] * 3, abs=1e-4)
    run.add([2], [0], 0, [4], False, False)
    run.add([4], [0], 0, [8], False, False)
    assert own_step(run, 8, 16, ends=True) == 2 + 4 + 8
    assert own_step(run, 16, 5) == 3 * 16  # a new episode, though it begins where the last one ended
    assert own_step(run, 7, 9) == 3 * 7
    assert run.agent.interruptions == [5]


def test_after_a_takeover_a_flow_policy_plans_anew_from_its_true_history():
    run = learner(LINE, small_fmq(chunk=4, history=3))
    own_step(run, 1, 2)
    run.add([2], [50], 0, [3], False, False)
    generator = torch.Generator().set_state(run._trainer.collector.rng.generator.get_state())
    controller, carry = run.agent.controller, run.agent.controller.initial_carry(1)
    for obs in (1.0, 2.0):
        carry = controller.act(torch.tensor([[obs]]), carry, torch.tensor([obs == 1]), torch.Generator(), True).carry
    plan, used, history = carry
    wanted = controller.act(torch.tensor([[3.0]]), (plan, used * 0, history), torch.tensor([False]), generator, True)
    assert run.act([3]) == pytest.approx(50 + 50 * wanted.action.item(), abs=1e-4)


def test_an_observation_that_jumps_begins_an_episode_in_the_replay():
    run = learner(Anything(), small_dqn(n_step=3, gamma=1.0, learning_starts=100, prioritized=False))
    for obs, next_obs in [(0, 1), (1, 2), (7, 8), (8, 9)]:
        run.add([obs], 0, 1.0, [next_obs], False, False)
    batch = run.agent.replay.sample(64)
    found = set(zip(batch.obs[:, 0].tolist(), batch.next_obs[:, 0].tolist(), batch.reward.tolist(), strict=True))
    assert found == {(0, 2, 2), (1, 2, 1), (7, 9, 2), (8, 9, 1)}


def test_arrays_that_the_user_fills_again_are_copied_and_nested_values_arrive_in_training_units():
    with noting(Idle, Anything(NESTED, MIXED_ACTIONS), background=True) as run:
        obs = {"body": (torch.tensor([0.5, -0.5]), -1), "camera": np.full((40, 48, 3), 9, np.uint8)}
        assert MIXED_ACTIONS.contains(run.act(obs))
        action = {"hands": ([1, 0], np.array([3.0, 0.0])), "grid": [[1, 2], [3, 4]], "gear": 9}
        run.add(obs, action, np.array([2]), obs, np.True_, 0)
        obs["camera"][:], obs["body"][0][:], action["hands"][1][:] = 0, 0, 0
    (step,) = run.agent.steps
    assert step.obs["camera"].shape == (1, 3, 40, 48) and (step.next_obs["camera"] == 9).all()
    assert [x.tolist() for x in step.obs["body"]] == [[[0.5, -0.5]], [1]]
    assert tree_map(torch.Tensor.tolist, step.action) == {
        "gear": [2],
        "grid": [[1, 2, 3, 4]],
        "hands": ([[1, 0]], [[-0.5, 1]]),
    }
    assert (step.reward.item(), step.terminated.item(), step.truncated.item()) == (2, True, False)


@pytest.mark.parametrize("order", ["reads again", "acts ahead", "only acts"])
def test_a_loop_whose_steps_never_join_is_warned_once(order):
    run = noting(Historian)
    with pytest.warns(hl.HotloopWarning, match="Call act and add in turn") as caught:
        for obs in range(30):
            run.act([obs + (order == "acts ahead")])
            if order != "only acts":
                run.add([obs], [0], 0, [obs + 1 - 0.5 * (order == "reads again")], False, False)
    assert len(caught) == 1


GOOD = {"obs": [20], "action": [11], "reward": 0, "next_obs": [30], "terminated": False, "truncated": False}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": [np.nan]}, NonFiniteError, "The observation holds nan"),
        ({"next_obs": [np.inf]}, NonFiniteError, "next observation holds inf"),
        ({"next_obs": [1, 2]}, SpaceError, r"next observation has shape \(2,\)"),
        ({"obs": ([20], {})}, SpaceError, r"env.reset\(\) returns"),
        ({"action": [np.nan]}, NonFiniteError, "The action holds nan"),
        ({"action": [100.1]}, SpaceError, r"100.1 at index \[0\], outside its bounds of 0 to 100"),
        ({"action": [-1]}, SpaceError, "outside its bounds"),
        ({"action": [[1]]}, SpaceError, "The action has shape"),
        ({"reward": np.nan}, NonFiniteError, "The reward is nan"),
        ({"reward": 1e39}, NonFiniteError, "no finite float32"),
        ({"reward": [1, 2]}, FieldError, "reward must be one value"),
        ({"reward": None}, FieldError, "reward must be one value"),
        ({"terminated": 0.5}, FieldError, "terminated must be True or False"),
        ({"truncated": {}}, FieldError, "truncated must be one value"),
        ({"takeover": "no"}, FieldError, "takeover must be one value"),
        ({"next_legal": [1]}, SpaceError, "masked=True"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(change, error, message):
    run = noting(Planner)
    own_step(run, 10, 20)
    run.act([20])
    with pytest.raises(error, match=message):
        run.add(**GOOD | change)
    assert run.steps == len(run.agent.steps) == 1
    run.add(**GOOD)
    assert own_step(run, 30, 40) == 12 and not run.agent.interruptions


def test_a_person_may_move_beyond_the_bounds_that_a_policy_inferred(tmp_path):
    episode = {"observations": np.zeros((5, 3), np.float32), "actions": np.float32([[-0.5], [0.5], [0], [0]])}
    source = hl.Trainer(None, small_fmq(critics=0), dataset=hl.OfflineDataset.from_episodes([episode]), progress=False)
    run = learner(pendulum(), small_fmq(critics=2), start_from=source.policy)
    with pytest.raises(DatasetError, match=r"bounds of the saved policy.*with_clipped_actions"):
        learner(pendulum(), small_fmq(critics=2), start_from=source.policy, dataset=random_play())
    run.save(tmp_path)
    for each in (run, hl.Learner.load(tmp_path)):
        with pytest.raises(SpaceError, match="outside its bounds of -2 to 2"):
            each.add([1, 0, 0], [2.5], 0, [1, 0, 0], False, False)
        with pytest.warns(hl.HotloopWarning, match="-0.5 to 0.5, which were inferred"):
            each.add([1, 0, 0], [1.5], 0, [1, 0, 0], False, False)
        assert each.agent.replay.online.fields.tensors["action"].max() == 1


def test_masks_are_required_and_checked_but_not_at_an_episodes_end():
    run = learner(Anything(masked=True), small_dqn())
    for legal, message in [(None, "4 flags"), ([1, 0], "4 flags"), ([0, 0, 0, 0], "no legal action")]:
        with pytest.raises(SpaceError, match=message):
            run.act([0], legal)
        with pytest.raises(SpaceError, match=message):
            run.add([0], 1, 0, [1], False, False, next_legal=legal)
    with pytest.raises(SpaceError, match="not in its space"):
        run.add([0], 4, 0, [1], True, False)
    run.add([0], 1, 0, [1], True, False)
    assert run.steps == 1 and {run.act([0], [0, 0, 1, 0]) for _ in range(10)} == {2}


def test_an_action_is_never_nan_or_out_of_bounds():
    run = noting(Historian)
    assert run.act([1e30]) == 100 and run.act([-1e30]) == 0
    run = learner(pendulum(), small_fmq())
    with torch.no_grad():
        for weights in run.agent.controller.actor.parameters():
            weights.fill_(np.nan)
    with pytest.raises(NonFiniteError, match="NaN"):
        run.act([1, 0, 0])


@pytest.mark.parametrize(
    ("env", "algorithm", "options", "message"),
    [
        (LINE, hl.PPO(), {}, "off-policy algorithm such as hl.SAC"),
        (LINE, small_fmq(critics=0), {}, "only imitates"),
        (LINE, small_sac(), {"masked": True}, "masked=True needs Discrete"),
        (LINE, small_sac(), {"eval_every": 5}, "takes no eval_every"),
        (LINE, small_sac(), {"backgrond": True}, "Learner.*background"),
        (LINE, small_sac(), {"max_backlog": -1}, "max_backlog"),
        (Goals(), small_sac(hindsight=True), {}, r"hl.Hindsight\(reward="),
    ],
)
def test_what_cannot_work_is_refused_before_its_folder_is_made(env, algorithm, options, message, tmp_path):
    with pytest.raises(hl.HotloopError, match=message):
        learner(env, algorithm, run_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_folder_gets_rows_and_a_checkpoint_even_after_an_error_and_a_loaded_run_goes_on_in_it(tmp_path):
    loop = Loop(pendulum())
    with pytest.raises(OSError, match="cable"), learner(loop.env, small_sac(), run_dir=tmp_path, log_every=10) as run:
        loop.run(run, 24).add(loop.obs, [0], -1, loop.obs, False, False)
        raise OSError("cable")
    with pytest.raises(SettingError, match="closed"):
        run.act(loop.obs)
    with hl.Learner.load(tmp_path, checkpoint_every=15) as resumed:
        loop.run(resumed, 7)
        assert hl.Learner.load(tmp_path, run_dir=None).steps == 30
    metrics = hl.load_metrics(tmp_path)
    assert metrics["steps"].tolist() == [10, 20, 25, 30, 32]
    assert metrics["takeover_rate"].tolist() == [0, 0, 0.2, 0, 0] and metrics["episode_length"][1] == 13
    assert tomllib.loads((tmp_path / "run.toml").read_text())["algorithm"] == "sac"


def test_it_starts_from_a_policy_and_trades_checkpoints_with_a_trainer(tmp_path):
    simulated = trainer("Pendulum-v1", small_sac(), num_envs=2)
    simulated.train(40)
    simulated.save(tmp_path / "simulated")
    run = learner(pendulum(), small_sac(), start_from=tmp_path / "simulated")
    assert run.steps == 0 and run.policy.act([1, 0, 0]) == simulated.policy.act([1, 0, 0])
    with pytest.warns(hl.HotloopWarning, match="num_envs from 2 to 1"):
        run = Loop(pendulum()).run(hl.Learner.load(tmp_path / "simulated"), 10)
    assert (run.steps, run.updates) == (50, simulated.updates + 10) and run.agent.critic_optimizer.lr > 0
    run.save(tmp_path / "real")
    again = hl.Trainer.load(tmp_path / "real", "Pendulum-v1")
    assert again.train(5)["updates"] == run.updates + 5


def test_schedules_stop_half_way_without_a_length_and_warn_once_past_one(monkeypatch):
    monkeypatch.setattr("hotloop.training.fed.SHORTEST_OPEN_HORIZON", 40)
    run = Loop(Anything()).run(learner(Anything(), small_dqn(lr=0.01)), 100)
    assert float(run.agent.optimizer.lr) == pytest.approx(0.005, rel=0.05)
    with pytest.warns(hl.HotloopWarning, match="past total_steps") as caught:
        Loop(Anything()).run(learner(Anything(), small_dqn(), total_steps=5), 10)
    assert len(caught) == 1


def test_it_learns_under_the_users_inference_mode_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    with torch.inference_mode():
        run = Loop(pendulum()).run(learner(pendulum(), small_sac()), 25)
    assert_same(snapshot(run.agent), snapshot(Loop(pendulum()).run(learner(pendulum(), small_sac()), 25).agent))
    assert run.updates == 5 and torch.equal(state, torch.get_rng_state())


def test_ctrl_c_waits_until_the_step_is_stored_and_counted(monkeypatch):
    run, observe = noting(Historian), Scribe.due
    monkeypatch.setattr(Scribe, "due", lambda self, clock: signal.raise_signal(signal.SIGINT) or (self.interrupt,))
    with pytest.raises(KeyboardInterrupt):
        own_step(run, 1, 2)
    assert run.steps == 1 and run.agent.interruptions == [1]
    monkeypatch.setattr(Scribe, "due", observe)
    assert own_step(run, 2, 3) == 4 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_hook_that_would_never_be_called_warns():
    with pytest.warns(hl.HotloopWarning, match="never calls on_rollout"):
        learner(pendulum(), small_sac(), on_rollout=print)


def test_a_trainers_checkpoint_loads_without_asking_for_its_hook_or_its_info(tmp_path):
    trainer("Pendulum-v1", small_sac(), on_rollout=print, log_info=("speed",)).save(tmp_path)
    with hl.Learner.load(tmp_path) as run:  # any warning would be raised
        obs = np.float32([1, 0, 0])
        run.add(obs, run.act(obs), 0, obs, False, True)


def test_a_controller_that_keeps_extras_is_refused():
    class Keeper(Historian):
        def act(self, obs, *others):
            return super().act(obs, *others)._replace(extras=obs)

    with pytest.raises(SettingError, match="Work them out in observe"):
        noting(Keeper)


def test_categories_that_do_not_start_at_zero_are_stored_from_zero():
    run = learner(Anything(Discrete(3, start=5), Discrete(2, start=-7)), small_dqn(n_step=1))
    assert run.act(6) in (-7, -6)
    run.add(6, -6, 1, 7, False, False)
    batch = run.agent.replay.sample(1)
    assert (batch.obs.item(), batch.action.item(), batch.next_obs.item()) == (1, 1, 2)


@pytest.mark.parametrize("by_a_trainer", [False, True])
def test_pretraining_is_saved_by_closing_and_goes_on_online_after_loading(by_a_trainer, tmp_path):
    algorithm, options = small_fmq(chunk=2, learning_starts=0), {"dataset": random_play(), "run_dir": tmp_path}
    with trainer(None, algorithm, **options) if by_a_trainer else learner(pendulum(), algorithm, **options) as first:
        first.pretrain(5)
        if by_a_trainer:
            first.save(tmp_path / "checkpoint")
    with hl.Learner.load(tmp_path, background=True) as run:
        assert_same(run.policy.controller.state_dict(), first.policy.controller.state_dict())
        assert Loop(pendulum()).run(run, 4).updates == 9
        with pytest.raises(SettingError, match="before the first environment step"):
            run.pretrain(1)
    assert hl.load_metrics(tmp_path)["updates"].tolist() == [5, 9]


def test_a_step_that_breaks_off_while_it_is_stored_ends_its_episode(monkeypatch):
    run = noting(Historian)
    own_step(run, 1, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run._trainer.collector, "_remember", lambda step: 1 / 0)
        own_step(run, 2, 3)
    own_step(run, 3, 4)
    assert run.steps == 2 and run.agent.interruptions == [1] and run.agent.steps[1].obs == 3


def test_an_imitating_policy_is_refused_until_it_is_given_critics():
    imitator = trainer(None, small_fmq(critics=0), dataset=random_play())
    imitator.pretrain(2)
    with pytest.raises(SettingError, match="the same settings and critics=2"):
        learner(pendulum(), small_fmq(), start_from=imitator.policy)
    run = learner(pendulum(), small_fmq(critics=2), start_from=imitator.policy)
    assert Loop(pendulum()).run(run, 25).updates == 5
