"""Running several of the command line's runs side by side in this process, on one GPU or more."""

import gc
import itertools
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, TypeAlias

import torch

from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.nets.encoders import has_image
from hotloop.system.devices import free_bytes, resolve_device
from hotloop.training import Trainer
from hotloop.training.signals import Signals
from hotloop.training.turns import Entrant, can_have_a_lane, leave, take_turns

MOST_ON_A_CARD = 16  # torch has 32 streams for each GPU, and graphs need some of them
MOST_MEMORY = 0.25  # a GPU takes another run until this share of what was free is gone; updates need the rest
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS", "32"  # CUDA reads this as it starts. With its usual 8, streams share queues.

# It first builds its trainer, and yields that. The rest are its turns.
Run: TypeAlias = Generator[Any, None, None]


def cards_for(device: str) -> list[torch.device]:
    """The GPUs that runs on `device` can be spread over. A CPU counts as one only when tests stand it in for one."""
    if takes_shortcuts(chosen := resolve_device(device)):
        return []
    if chosen.type == "cuda" and device in ("auto", "cuda"):
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [chosen]


def share_cards(runs: Sequence[Run], cards: Sequence[torch.device], shows_progress: bool) -> dict[int, Exception]:
    """Train the runs in groups, each as large as the GPUs can hold. Gives the error of each failed run, by index."""
    waiting, failures = deque(enumerate(runs)), dict[int, Exception]()
    with ExitStack() as at_the_end:
        for run in runs:
            at_the_end.callback(run.close)
        while waiting:
            group, signals = _next_group(waiting, cards, failures), Signals()
            places = list(group)
            with signals.caught(saves=True):
                endings = take_turns(list(group.values()), signals, shows_progress and bool(group))
            failures |= {places[place]: error for place, error in leave(signals, endings).items()}
            del group, endings
            gc.collect()  # or these replays would crowd out the next
    return dict(sorted(failures.items()))


def _next_group(
    waiting: deque[tuple[int, Run]], cards: Sequence[torch.device], failures: dict[int, Exception]
) -> dict[int, Entrant]:
    group, free_before = dict[int, Entrant](), dict[torch.device, int]()
    for card in itertools.islice(itertools.cycle(cards), MOST_ON_A_CARD * len(cards)):
        if not waiting:
            break
        place, run = waiting[0]
        try:
            free = free_bytes(card)
            if free < (1 - MOST_MEMORY) * free_before.setdefault(card, free):
                continue
            with torch.cuda.device(card) if card.type == "cuda" else nullcontext():  # which "auto" then means
                trainer = next(run)
        except Exception as error:
            failures[waiting.popleft()[0]] = error
            continue
        waiting.popleft()
        length = (trainer.pretrain_updates or 0) + (trainer.total_steps or 0) - trainer.pretrained - trainer.steps
        group[place] = Entrant(trainer, run, max(0, length))
        if _fills_a_card(trainer):
            break
    return group


def _fills_a_card(trainer: Trainer) -> bool:
    return has_image(trainer.policy.task.spec().observation_space) or not can_have_a_lane(trainer)
