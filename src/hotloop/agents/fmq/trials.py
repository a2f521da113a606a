"""Fine-tuning by trial: a change to a policy is kept only once whole episodes have shown it to be better.

Three arms take turns. The trusted actor is the one that the policy plays. The challenger is fitted to the trusted one
plus a step of `radius` up the critics' gradient. The search is the critics' choice among the trusted actor's actions.

In a round, each environment plays one episode that counts. Counting every episode would favour the short ones.
"""

import math
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.agents.fmq.spread import Spread
from hotloop.contract import Step
from hotloop.graphs.state import DeviceModule
from hotloop.system.ranks import SharedByRanks

TRUSTED, CHALLENGER, SEARCH, FORMER = range(4)  # the arms, and the record of the actor that was trusted before
ARMS = 12  # environments this far apart play the same arm

FEWEST_EPISODES, MOST_EPISODES = 2, 10  # of an arm, for a verdict
CLEAR, LIKELY, FALL = 2.0, 1.0, -2.0  # standard normal scores: to win early, to win at all, and to have fallen
FITTING_UPDATES = 150  # that the challenger gets after each change of its target, before it plays
STEP_PER_VARIANCE, LEAST_STEP = 5.0, 0.1
RETURN_STEPS = 5  # of the critics' targets, unless the data are broad, and so far from what the policy will do
FULL_RATE_RADIUS = 0.6  # a smaller step is fitted at a lower rate, or the optimiser's noise would outweigh it
LARGEST_RADIUS = 3.0
SMALLEST_SHARE, LARGEST_SHARE = 0.25, 3.0  # of the first radius; further out, the critics have seen too few actions


class Record(NamedTuple):
    """The returns of one arm's episodes."""

    episodes: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # of the returns' distances from their mean
    lowest: float = 0.0

    def joined(self, returns: list[float]) -> "Record":
        episodes, mean, squares, lowest = self
        for value in returns:
            lowest = min(lowest, value) if episodes else value
            episodes, distance = episodes + 1, value - mean
            mean += distance / episodes
            squares += distance * (value - mean)
        return Record(episodes, mean, squares, lowest)


class Verdict(Enum):
    OPEN = "more episodes are needed"
    BETTER = "better"
    NO_BETTER = "no better"
    BEHIND = "probably worse"
    FALLEN = "clearly worse"


# A step that made no clear difference was too small to show. Luck alone often puts a challenger behind, so that
# shrinks the radius only a little, or the steps would soon be too small for any trial to see.
RADIUS_FACTORS = {Verdict.BETTER: 1.25, Verdict.NO_BETTER: 1.5, Verdict.BEHIND: 0.85, Verdict.FALLEN: 1 / 3}


def normal_score(difference: float, variance: float, degrees: float) -> float:
    """Student's t for a `difference` with that estimated `variance`, as about the equally likely standard normal."""
    if variance <= 0:
        return math.copysign(math.inf, difference) if difference else 0.0
    return math.copysign(math.sqrt((degrees - 0.5) * math.log1p(difference**2 / variance / degrees)), difference)


def has_fallen(new: Record, old: Record) -> bool:
    """It is measured against the spread of `old` alone, since a failure adds to that of `new`.

    A failure of the kind that `old` has had too is no sign of a fall, so one of those is left out.
    """
    variance, episodes, mean = old.squares / (old.episodes - 1), new.episodes, new.mean
    if new.lowest >= old.lowest - math.sqrt(variance):
        if episodes == 1:
            return False
        episodes, mean = episodes - 1, (episodes * mean - new.lowest) / (episodes - 1)
    return normal_score(mean - old.mean, variance * (1 / episodes + 1 / old.episodes), old.episodes - 1) < FALL


def verdict(new: Record, old: Record, worst: float, only_clear_wins: bool = False) -> Verdict:
    """Whether the arm `new` is better than `old`.

    Rare failures hide in a few episodes, so it must still be ahead if its next one returns `worst`. A clear win,
    as an early one must be, survives two.
    """
    if new.episodes < 1 or old.episodes < FEWEST_EPISODES:
        return Verdict.OPEN
    if has_fallen(new, old):
        return Verdict.FALLEN
    gain, shares = new.mean - old.mean, 1 / new.episodes + 1 / old.episodes
    degrees, is_last = new.episodes + old.episodes - 2, min(new.episodes, old.episodes) >= MOST_EPISODES
    score = normal_score(gain, shares * (new.squares + old.squares) / degrees, degrees)
    failures, least_score = (1, LIKELY) if is_last and not only_clear_wins else (2, CLEAR)
    if new.episodes >= FEWEST_EPISODES and score > least_score and new.joined([worst] * failures).mean > old.mean:
        return Verdict.BETTER
    if new.episodes >= FEWEST_EPISODES and score < -LIKELY:
        return Verdict.BEHIND
    return Verdict.NO_BETTER if is_last else Verdict.OPEN


class Ruling(NamedTuple):
    """What the agent must do at the end of a round."""

    promote: bool  # the challenger becomes the trusted actor
    undo: bool  # the former actor does
    search_is_earned: bool
    fall: str | None  # the warning to give, if the return has clearly fallen


class Trials(DeviceModule, SharedByRanks):
    """Keeps the score of each arm, and the radius. Only `observe` is captured; the rest runs on the host."""

    returns: Tensor  # of each environment's running episode
    lengths: Tensor
    counts: Tensor  # whether that episode counts for this round
    results: Tensor  # each environment's return in this round, or NaN until it has one
    is_by_hand: Tensor  # whether the steps come from a user's own loop
    records: Tensor
    worst: Tensor  # the lowest return so far, or 0 if that is lower
    known_failure: Tensor  # the lowest return that any trusted actor had before this round
    radius: Tensor
    first_radius: Tensor
    return_steps: Tensor
    fitting: Tensor  # updates since the challenger's target last changed
    verdicts: Tensor  # on the challenger
    promotions: Tensor
    falls: Tensor
    search_due: Tensor  # the count of verdicts from which the search is on trial
    search_return: Tensor  # in its latest trial

    def __init__(self, num_envs: int, device: torch.device) -> None:
        super().__init__()
        for name, value in {"returns": 0.0, "lengths": 0, "counts": True, "results": math.nan}.items():
            self.register_buffer(name, torch.full((num_envs,), value, device=device))
        for name in ("worst", "radius", "first_radius", "fitting", "verdicts", "promotions", "falls", "search_due"):
            self.register_buffer(name, torch.zeros((), device=device))
        self.register_buffer("is_by_hand", torch.tensor(False, device=device), persistent=False)
        self.register_buffer("return_steps", torch.tensor(1, device=device))
        self.register_buffer("search_return", torch.full((), -math.inf, device=device))
        self.register_buffer("known_failure", torch.full((), math.inf, device=device))
        self.register_buffer("records", torch.zeros(4, len(Record()), dtype=torch.float64, device=device))

    def begin(self, spread: Spread, size: int, radius: float | None, search_is_earned: bool) -> None:
        """Choose the first radius, unless one is given. A search that is not in use waits for the first verdict.

        Tilting a Gaussian moves it by its variance, so the step goes with the square of the policy's `spread` within a
        state. It is at least a small share of the spread over all states. `size` is the length of the actions.
        """
        if radius is None:
            each_entry = max(STEP_PER_VARIANCE * spread.within**2, LEAST_STEP * spread.overall)
            radius = min(math.sqrt(size) * each_entry, LARGEST_RADIUS)
        self.return_steps.fill_(1 if spread.is_broad else RETURN_STEPS)
        self.radius.fill_(radius)
        self.first_radius.fill_(radius)
        self.search_due.fill_(0 if search_is_earned else 1)

    def observe(self, step: Step) -> None:
        reward = step.reward
        if step.extras is not None:  # from `hl.Learner`: what a person earns is no credit to the arm
            self.is_by_hand.fill_(True)
            reward = torch.where(step.extras["takeover"], reward.clamp(max=0), reward)
        self.returns.add_(torch.where(step.valid, reward, 0))
        self.lengths.add_(step.valid)
        ended = step.terminated | step.truncated
        is_result = ended & step.valid & self.counts & self.results.isnan()
        self.results.copy_(torch.where(is_result, self.returns, self.results))
        self.returns.masked_fill_(ended, 0)
        self.lengths.masked_fill_(ended, 0)
        self.counts.logical_or_(ended)

    def interrupt(self) -> None:
        """An episode that a trainer cuts short is dropped. One that a person stops counts with its return so far."""
        is_result = self.is_by_hand & self.counts & (self.lengths > 0) & self.results.isnan()
        self.results.copy_(torch.where(is_result, self.returns, self.results))
        self.returns.zero_()
        self.lengths.zero_()
        self.counts.fill_(True)

    def share_of_rate(self) -> Tensor:
        """The factor on the challenger's learning rate."""
        return (self.radius / FULL_RATE_RADIUS).clamp(0.05, 1)

    def round_is_over(self) -> bool:
        return not self.ranks.largest(int(self.results.isnan().any()))

    def close_round(self, arms: list[int], search_is_earned: bool) -> Ruling:
        """Add its returns to the records of the `arms` that played them, and judge."""
        if (trusted := self.record(TRUSTED)).episodes:
            self.known_failure.clamp_(max=trusted.lowest)
        for returns in self.ranks.gather(self.results.tolist()):
            self.worst.clamp_(max=min(returns))
            for arm in set(arms):
                played = [x for row, x in enumerate(returns) if arms[row % ARMS] == arm]
                self._set_record(arm, self.record(arm).joined(played))
        self.results.fill_(math.nan)
        # An episode that is under way will have met two arms. An update that overlaps a simulator runs one step late.
        self.counts.copy_(self.lengths <= 1)
        search_is_earned = self._judge_search(search_is_earned)
        trusted, former = self.record(TRUSTED), self.record(FORMER)
        was_lucky = trusted.episodes >= MOST_EPISODES and former.episodes and trusted.mean < former.mean
        if (is_a_fall := self._verdict(TRUSTED, FORMER) is Verdict.FALLEN) or was_lucky:
            return self._undo(search_is_earned, is_a_fall)
        return self._judge_challenger(search_is_earned)

    def next_arms(self, can_search: bool) -> list[int]:
        """Each place goes to the arm that has the fewest episodes, among those that are waiting for a verdict."""
        episodes = {arm: self.record(arm).episodes for arm in (CHALLENGER, SEARCH, TRUSTED)}  # first wins a tie
        is_waiting = {
            TRUSTED: True,
            CHALLENGER: bool(self.fitting >= FITTING_UPDATES),
            SEARCH: can_search and bool(self.first_radius > 0) and bool(self.verdicts >= self.search_due),
        }
        arms = []
        for _ in range(ARMS):
            waiting = (
                [arm for arm in episodes if is_waiting[arm]] if episodes[TRUSTED] >= FEWEST_EPISODES else [TRUSTED]
            )
            arms.append(min(waiting, key=episodes.__getitem__))
            episodes[arms[-1]] += 1
        return arms

    def record(self, arm: int) -> Record:
        return Record(*self.records[arm].tolist())

    def figures(self) -> dict[str, float]:
        """For the log."""
        trusted = self.record(TRUSTED)
        counts = {"trust_radius": float(self.radius), "promotions": float(self.promotions), "falls": float(self.falls)}
        return counts | ({"trusted_return": trusted.mean} if trusted.episodes else {})

    def _judge_search(self, is_earned: bool) -> bool:
        """The critics keep changing, so a search that wins is soon tried again. One that loses waits ever longer.

        Only a clear win puts it to use, since the search that a policy will play is not quite the one that was tried.
        """
        found = self._verdict(SEARCH, TRUSTED, only_clear_wins=not is_earned)
        if found is Verdict.OPEN or self.verdicts < self.search_due:
            return is_earned
        self.search_due.copy_(self.verdicts + 2 if found is Verdict.BETTER else 4 * (self.verdicts + 1))
        self.search_return.fill_(self.record(SEARCH).mean)
        self._set_record(SEARCH, Record())
        return found is Verdict.BETTER

    def _judge_challenger(self, search_is_earned: bool) -> Ruling:
        challenger, trusted, found = self.record(CHALLENGER), self.record(TRUSTED), self._verdict(CHALLENGER, TRUSTED)
        fall = None
        if found is Verdict.FALLEN:
            fall = self._named_fall(f"a step of radius {float(self.radius):.2g}", challenger, trusted)
        elif found is Verdict.BETTER:
            self.promotions.add_(1)
            self._set_record(FORMER, trusted)
            self._set_record(TRUSTED, Record())
            search_is_earned = self._search_survives(search_is_earned, challenger)
        if found is not Verdict.OPEN:
            self.verdicts.add_(1)
            self._new_trial(RADIUS_FACTORS[found])
        return Ruling(found is Verdict.BETTER, False, search_is_earned, fall)

    def _search_survives(self, is_earned: bool, promoted: Record) -> bool:
        """It stays in use, and on trial, if it has done better than the actor that it would now give way to."""
        running = self.record(SEARCH)
        self._set_record(SEARCH, Record())
        if is_earned and (running.mean if running.episodes else float(self.search_return)) > promoted.mean:
            self.search_due.copy_(self.verdicts)
            return True
        self.search_due.clamp_(min=float(self.verdicts) + 2)
        return False

    def _undo(self, search_is_earned: bool, is_a_fall: bool) -> Ruling:
        former = self.record(FORMER)
        fall = self._named_fall("the step that was kept last", self.record(TRUSTED), former) if is_a_fall else None
        self._set_record(TRUSTED, former)
        self._set_record(FORMER, Record())
        self._new_trial(RADIUS_FACTORS[Verdict.FALLEN if is_a_fall else Verdict.BEHIND])
        return Ruling(False, True, search_is_earned, fall)

    def _new_trial(self, factor: float) -> None:
        first = float(self.first_radius)
        largest = max(first, min(LARGEST_SHARE * first, LARGEST_RADIUS))
        self.radius.mul_(factor).clamp_(SMALLEST_SHARE * first, largest)
        self.fitting.zero_()
        self._set_record(CHALLENGER, Record())

    def _named_fall(self, cause: str, fallen: Record, before: Record) -> str:
        self.falls.add_(1)
        episodes = f"{fallen.episodes:.0f} episode(s)"
        return f"With {cause}, the return fell from {before.mean:.4g} to {fallen.mean:.4g}, over {episodes}."

    def _verdict(self, new: int, old: int, only_clear_wins: bool = False) -> Verdict:
        """A short record may have met no failure by luck, so those of earlier trusted actors count for it too."""
        before = self.record(old)
        before = before._replace(lowest=min(before.lowest, float(self.known_failure)))
        return verdict(self.record(new), before, float(self.worst), only_clear_wins)

    def _set_record(self, arm: int, record: Record) -> None:
        self.records[arm] = torch.tensor(record, dtype=torch.float64)
