"""Fine-tuning by trial, on tasks whose returns the tests choose."""

import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from pytest import approx
from scipy import stats
from toys import Anything, assert_same, small_fmq, snapshot, trainer

import hotloop as hl
from hotloop.agents import FMQAgent
from hotloop.agents.fmq import trials
from hotloop.agents.fmq.spread import Spread
from hotloop.agents.fmq.trials import CHALLENGER, SEARCH, TRUSTED, Record, Trials, Verdict, normal_score, verdict
from hotloop.contract import Step
from hotloop.errors import HotloopWarning, SettingError
from hotloop.flow import BestOfN
from hotloop.flow.batches import bounded_shift

UNIT = Box(-1, 1, (1,))
OBS = np.zeros((200, 1), np.float32)


def record(*returns):
    return Record().joined(list(returns))


def test_a_record_holds_the_mean_and_the_variance():
    returns = np.random.default_rng(0).normal(1e6, 3, 20)
    found = record(*returns[:7]).joined(list(returns[7:]))
    assert (found.episodes, found.mean, found.squares / 19) == approx((20, returns.mean(), returns.var(ddof=1)))


@pytest.mark.parametrize("degrees", [2, 5, 18])
@pytest.mark.parametrize("t", [-4.0, -1.0, 0.5, 3.0])
def test_the_score_is_students_t_as_a_normal(t, degrees):
    assert normal_score(2 * t, 4.0, degrees) == approx(stats.norm.ppf(stats.t.cdf(t, degrees)), rel=0.05)


GOOD = record(500, 520, 540, 510, 530, 520)
CRASHES_AT_TIMES = record(*[-20, -22] * 9, -48)


@pytest.mark.parametrize(
    ("new", "old", "worst", "expected"),
    [
        (record(100), GOOD, 0, Verdict.FALLEN),
        (record(520, 530, 100, 525), GOOD, 0, Verdict.FALLEN),  # its own spread does not excuse it
        (record(560, 565, 570), GOOD, 0, Verdict.OPEN),  # one failure in four would undo that gain
        (record(*[560] * 10), record(*[515, 525] * 5), 0, Verdict.NO_BETTER),
        (record(-300, -320), record(-1000, -1000), -1000, Verdict.BETTER),
        (record(-300), record(-1000, -1000), -1000, Verdict.OPEN),
        (record(900), record(100), 0, Verdict.OPEN),
        (record(*[0] * 10), record(*[0] * 10), 0, Verdict.NO_BETTER),
        (record(0), record(1, 1), 0, Verdict.FALLEN),
        (record(-50), CRASHES_AT_TIMES, -50, Verdict.OPEN),
        (record(-50, -20, -21), CRASHES_AT_TIMES, -50, Verdict.BEHIND),
        (record(-50, -49), CRASHES_AT_TIMES, -50, Verdict.FALLEN),
        (record(-90), CRASHES_AT_TIMES, -90, Verdict.FALLEN),
    ],
)
def test_verdicts(new, old, worst, expected):
    assert verdict(new, old, worst) is expected


@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_narrow_win_keeps_a_search_in_use_but_does_not_put_it_there(is_in_use):
    new, old = record(*[560, 640] * 5), record(*[500, 540] * 5)  # one failure leaves it ahead, and two do not
    assert verdict(new, old, 0) is Verdict.BETTER
    assert verdict(new, old, 0, only_clear_wins=True) is Verdict.NO_BETTER
    scores = Trials(1, torch.device("cpu"))
    scores.records[[SEARCH, TRUSTED]] = torch.tensor([new, old], dtype=torch.float64)
    scores.results.fill_(520)
    assert scores.close_round([TRUSTED], is_in_use).search_is_earned == is_in_use


def test_a_kept_step_that_proves_a_little_worse_is_taken_back_but_is_no_fall():
    scores = Trials(1, torch.device("cpu"))
    scores.begin(Spread(0.1, 0.5), 1, 0.2, False)
    scores.records[[TRUSTED, trials.FORMER]] = torch.tensor([record(*[9, 11] * 5)] * 2, dtype=torch.float64)
    scores.results.fill_(9)
    ruling = scores.close_round([TRUSTED], False)
    assert ruling.undo and ruling.fall is None and scores.figures()["trust_radius"] == approx(0.17)


@pytest.mark.parametrize(("first_return", "falls"), [(10, 1), (0, 0)])
def test_a_failure_that_an_earlier_trusted_actor_has_had_is_no_fall(first_return, falls):
    scores = Trials(1, torch.device("cpu"))
    for value in (first_return, 10):
        scores.results.fill_(value)
        scores.close_round([TRUSTED], False)
    scores.records[TRUSTED] = torch.tensor(record(*[9, 11] * 5), dtype=torch.float64)  # as after a promotion
    scores.results.fill_(0)
    scores.close_round([CHALLENGER], False)
    assert scores.falls == falls


def test_steps_that_never_show_stop_growing():
    scores = Trials(1, torch.device("cpu"))
    scores.begin(Spread(0.1, 0.5), 1, 0.1, False)
    for arm in [TRUSTED] * 10 + [CHALLENGER] * 50:
        scores.results.fill_(1)
        scores.close_round([arm], False)
    assert scores.verdicts == 5 and scores.figures()["trust_radius"] == approx(0.3)


def test_an_mlp_that_cannot_fit_smooth_actions_says_so(monkeypatch):
    monkeypatch.setattr("hotloop.agents.fmq.agent.SHORTEST_JUDGED", 20)
    env, rng = bandit(lambda a: a), np.random.default_rng(0)
    rough, smooth = (hl.record(lambda obs, size=size: rng.uniform(-size, size, 1), env, 9) for size in (1, 0.01))
    trainer(None, small_fmq(critics=0), dataset=rough).pretrain(20)
    with pytest.warns(HotloopWarning, match=r"vary by only 0.3%, so it will jitter.*imitation\(\)"):
        trainer(None, small_fmq(critics=0), dataset=smooth).pretrain(20)


def test_steps_that_change_nothing_grow_until_they_would_show():
    rng, growth = np.random.default_rng(0), []
    for _ in range(400):
        found = played_out(rng, lambda rng: rng.normal(150, 70), lambda rng: rng.normal(150, 70))
        growth.append(math.log(trials.RADIUS_FACTORS[found]))
    assert np.mean(growth) > 0


def played_out(rng, new, old):
    first, second = Record(), Record()
    while (found := verdict(first, second, 0)) is Verdict.OPEN:
        first, second = first.joined([new(rng)]), second.joined([old(rng)])
    return found


@pytest.mark.parametrize(
    ("new", "old", "least", "most"),
    [
        (lambda rng: rng.normal(545, 30) * (rng.random() > 0.15), lambda rng: rng.normal(525, 30), 0, 0.03),
        (lambda rng: rng.normal(150, 70), lambda rng: rng.normal(150, 70), 0, 0.2),
        (lambda rng: rng.normal(220, 70), lambda rng: rng.normal(150, 70), 0.7, 1),
    ],
    ids=["quicker but fails at times", "equal", "a deviation better"],
)
def test_how_often_a_challenger_wins(new, old, least, most):
    rng = np.random.default_rng(0)
    assert least <= np.mean([played_out(rng, new, old) is Verdict.BETTER for _ in range(400)]) <= most


def step(reward, ended, valid=None, extras=None):
    ended = torch.tensor(ended, dtype=torch.bool)
    valid = torch.ones_like(ended) if valid is None else torch.tensor(valid, dtype=torch.bool)
    return Step(None, None, torch.tensor(reward).float(), None, ended, torch.zeros_like(ended), valid, None, extras)


def test_each_environment_gives_one_whole_episode_to_a_round():
    scores = Trials(2, torch.device("cpu"))
    for reward, ended in (([1, 5], [1, 0]), ([2, 5], [1, 0]), ([3, 5], [0, 0])):
        scores.observe(step(reward, ended))
        assert not scores.round_is_over()
    scores.observe(step([3, 5], [0, 1]))
    assert scores.round_is_over() and scores.results.tolist() == [1, 20]
    scores.close_round([TRUSTED, CHALLENGER], False)
    assert (scores.record(TRUSTED).mean, scores.record(CHALLENGER).mean) == (1, 20)
    scores.observe(step([3, math.nan], [1, 0], valid=[1, 0]))  # the first began under another arm
    scores.observe(step([7, 8], [1, 1]))
    assert scores.results.tolist() == [7, 8]


def test_what_a_person_earns_is_no_credit_to_the_arm():
    scores = Trials(1, torch.device("cpu"))
    for reward, takeover, ended in ((2, False, 0), (-1, True, 0), (10, True, 1)):
        scores.observe(step([reward], [ended], extras={"takeover": torch.tensor([takeover])}))
    assert scores.results.tolist() == [1]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("flags", [True, False], ids=["ended", "stopped by hand"])
def test_in_a_users_loop_a_harmful_challenger_is_charged_with_its_own_episodes(quick, background, flags):
    source = pretrained(bandit(lambda a: 1 + a), 0.0, 0.1, network="residual", candidates=1).policy
    settings = small_fmq(network="residual", hidden=(32,), learning_starts=0, candidates=1, trust_radius=2.0, gamma=0.0)
    crashes, time = 0, 0.0
    with hl.Learner(
        UNIT, UNIT, settings, start_from=source, background=background, device="cpu", progress=False
    ) as learner:
        with pytest.warns(HotloopWarning, match="The step is undone"):
            for _ in range(12):
                for number in range(6):
                    action = learner.act([time])
                    crashed = abs(action[0]) > 0.35
                    learner.add(
                        [time], action, -99 if crashed else 1 + action[0], [time + 1e-3], False, flags and number == 5
                    )
                    time += 1e-3
                crashes, time = crashes + crashed, time + 1e-2
                if learner.agent.trials.falls:
                    break
            learner.wait()
        assert crashes <= 2 and learner.agent.trials.promotions == 0


def test_an_actor_that_is_noisier_than_its_smooth_data_starts_cautiously():
    env = bandit(lambda a: a)
    run = trainer(env, small_fmq(learning_starts=0, lr=1e-6), dataset=hl.record(lambda obs: [0.3], env, 9))
    run.pretrain(40)
    assert run.policy.controller.way_of_acting() == BestOfN(1) and run.train(1)["trust_radius"] < 0.1
    with pytest.warns(HotloopWarning, match="A chunk has 3 numbers"):
        trainer(None, small_fmq(hidden=(2,), chunk=3), dataset=hl.record(lambda obs: [0.3], env, 1)).pretrain(1)


def test_a_step_is_shorter_where_the_gradient_is_small_and_ignores_what_lies_past_a_bound():
    gradient, action = torch.tensor([[3.0, 4.0], [0.0, 1.0], [9.0, -3.0]]), torch.tensor([[0, 0], [0, 0], [1.0, 1.0]])
    expected = [[0.3, 0.4], [0, 0.5 / 3], [0, -0.5]]
    assert bounded_shift(gradient, action, torch.tensor(0.5)).numpy() == approx(np.array(expected))


def bandit(pay):
    return partial(Anything, UNIT, UNIT, lambda obs, action: pay(action[0]), length=4)


def pretrained(env, center, spread, **settings):
    rng = np.random.default_rng(0)
    data = hl.record(lambda obs: np.float32([center + spread * rng.uniform(-1, 1)]), env, 40)
    base = {"gamma": 0.0, "lr": 5e-3, "hidden": (32,), "batch_size": 32, "learning_starts": 0, "capacity": 1000}
    run = trainer(env, small_fmq(**base | settings), dataset=data, total_steps=1000, log_every=20)
    run.pretrain(300)
    return run


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(trials, "FITTING_UPDATES", 20)


@pytest.mark.filterwarnings("ignore:.*The step is undone")
def test_a_poor_policy_improves_and_only_at_a_promotion(quick):
    run = pretrained(bandit(lambda a: -abs(a - 0.6)), -0.3, 0.1, network="residual", trust_radius=0.15, trials=True)
    means, changes = [run.policy.with_options().act_batch(OBS).mean()], [0]
    for _ in range(25):
        run.train(20)
        changes.append(hash(run.agent.trials.record(trials.FORMER)) - hash(Record()))
        means.append(run.policy.with_options(search=BestOfN(1)).act_batch(OBS).mean())
    assert means[0] == approx(-0.3, abs=0.05) and means[-1] == approx(0.6, abs=0.2)
    assert np.array_equal(np.diff(means) != 0, np.diff(changes) != 0)


def test_a_critic_that_misleads_does_no_harm(quick):
    """More pays more, up to a cliff that the demonstrations never came near."""
    env = bandit(lambda a: 1 + a if a < 0.35 else -5)
    run = pretrained(env, 0.0, 0.1, network="residual", trust_radius=2.0, trials=True, candidates=1)
    before = snapshot(run.agent.controller.actor)
    with pytest.warns(HotloopWarning, match=r"a step of radius 2, the return fell from [34]\.\d+ to -\d+.*is undone"):
        while not (row := run.train(4))["falls"]:
            assert run.steps < 100
    assert row["trust_radius"] == approx(2 / 3) and row["promotions"] == 0
    assert_same(run.agent.controller.actor.state_dict(), before)
    assert_same(run.agent.actor.state_dict(), before, 0.01)  # it has made one update since


def test_a_step_that_was_kept_by_luck_is_undone(quick):
    mood = {"pay": lambda a: a}
    run = pretrained(bandit(lambda a: mood["pay"](a)), 0.0, 0.1, network="residual", trust_radius=0.6, trials=True)
    before = snapshot(run.agent.controller.actor)
    while not run.train(4)["promotions"]:
        assert run.steps < 200
    assert run.policy.with_options(search=BestOfN(1)).act_batch(OBS).mean() > 0.2
    mood["pay"] = lambda a: -100 * abs(a)
    with pytest.warns(HotloopWarning, match="the step that was kept last, the return fell"):
        run.train(12)
    assert_same(run.agent.controller.actor.state_dict(), before)


@pytest.mark.parametrize(("spread", "search"), [(1.0, BestOfN(4)), (0.1, BestOfN(1))])
def test_offline_only_broad_data_are_searched(spread, search, tmp_path):
    run = pretrained(bandit(lambda a: a), 0.0, spread, network="residual")
    run.policy.save(tmp_path)
    for policy in (run.policy, hl.load_policy(tmp_path, device="cpu")):
        assert np.array_equal(*(policy.with_options(search=x).act_batch(OBS) for x in (None, search)))
    assert (run.train(1)["trust_radius"] > 0.3) == (spread == 1)


def test_pretraining_is_the_same_with_and_without_trials():
    with_trials, without = (pretrained(bandit(lambda a: a), 0.0, 1.0, trials=x).agent.controller for x in (True, False))
    assert_same(with_trials.actor.state_dict(), without.actor.state_dict())
    assert_same(with_trials.critics.state_dict(), without.critics.state_dict())


def with_own_agent(**methods):
    kind = type("Mine", (FMQAgent,), methods)
    settings = type("MyFMQ", (hl.FMQ,), {"build": lambda self, spec, run: kind(self, spec, run)})
    algorithm = settings(hidden=(8,), batch_size=8, capacity=99, encoder=lambda space: torch.nn.Linear(1, 4))
    env = bandit(lambda a: a)
    run = trainer(env, algorithm, dataset=hl.record(lambda obs: [0.0], env, 4))
    run.pretrain(3)
    return run


def test_a_subclass_can_replace_the_target():
    run = with_own_agent(q_target=lambda self, batch: torch.full_like(batch.reward, 100))
    assert run.train(4)["critic_loss"] > 1000


def test_your_own_optimiser_leaves_the_encoder_alone_or_is_told_that_it_does_not():
    run = with_own_agent(make_optimizer=lambda self: hl.Adam(self.parameter_groups(), 0.1, weight_decay=0.1))
    before = snapshot(run.agent.controller.encoder)
    run.train(4)
    assert_same(run.agent.controller.encoder.state_dict(), before)
    with pytest.warns(HotloopWarning, match=r"give it self.parameter_groups\(\)"):
        with_own_agent(make_optimizer=lambda self: hl.Adam(self.parameters())).train(4)


def test_a_search_that_does_worse_in_practice_is_dropped(quick):
    mood = {"pay": lambda a: a}
    run = pretrained(bandit(lambda a: mood["pay"](a)), 0.0, 1.0, network="residual", candidates=16)
    run.agent.optimizer.first_lr, mood["pay"] = 0.0, lambda a: -a  # the critics stay wrong
    assert run.policy.controller.way_of_acting() == BestOfN(16)
    with warnings.catch_warnings(action="ignore"):
        assert run.train(100)["searching"] == 0
    assert abs(run.policy.act_batch(OBS).mean()) < 0.2


def test_each_environment_plays_its_own_arm():
    run = pretrained(bandit(lambda a: a), 0.0, 1.0, network="residual", candidates=32)
    controller = run.agent.controller
    controller.arms.copy_(torch.tensor([TRUSTED, CHALLENGER, SEARCH] * 4))
    controller.challenger.flow.center.fill_(-9)
    means = run.policy.with_options(deterministic=False).act_batch(np.zeros((600, 1))).reshape(-1, 3).mean(0)
    assert means == approx([0, -1, 0.9], abs=0.3)


@pytest.mark.parametrize(
    ("settings", "on_trial"),
    [({}, True), ({"trust_radius": 1.0}, False), ({"anchor_tau": 0.1}, False), ({"trials": False}, False)],
    ids=str,
)
def test_who_gets_trials(settings, on_trial):
    env = bandit(lambda a: a)
    source = trainer(env, small_fmq(), dataset=hl.record(lambda obs: [0.0], env, 2))
    assert (trainer(env, small_fmq(**settings), start_from=source.policy).agent.trials is not None) == on_trial
    assert trainer(env, small_fmq(**settings)).agent.trials is None
    assert (
        trainer(
            env, hl.FMQ.published(hidden=(4,), capacity=50, chunk=2), dataset=hl.record(lambda obs: [0.0], env, 2)
        ).agent.trials
        is None
    )


def test_a_moving_anchor_and_an_endless_episode_are_named(monkeypatch):
    env = bandit(lambda a: a)
    with pytest.raises(SettingError, match="only on evidence"):
        trainer(env, small_fmq(trials=True, anchor_tau=0.1))
    monkeypatch.setattr("hotloop.agents.fmq.advice.LONGEST_EPISODE", 25)
    with pytest.warns(HotloopWarning, match="time limit, or use trials=False"):
        trainer(partial(env, length=99), small_fmq(trials=True)).train(30)
