"""The loss on episodes that pretraining never sees. Windows and noise are fixed, so only the weights change it."""

import zlib
from typing import Any, Self

import torch
from gymnasium.spaces import Box
from torch import Tensor

from hotloop.contract import Agent, Offline, checked_result
from hotloop.data import OfflineDataset
from hotloop.errors import SettingError
from hotloop.io.archive import Archive
from hotloop.io.descriptions import Task, pack, unpack
from hotloop.nets.encoders import has_image
from hotloop.replay.budget import row_bytes
from hotloop.replay.store import Store
from hotloop.spaces import ActionCodec
from hotloop.spaces.structure import example_of
from hotloop.system.seeds import NetworkRng, Rng
from hotloop.training.engine import Engine
from hotloop.trees import tree_leaves

WINDOWS, WINDOWS_WITH_IMAGES, ROWS_AT_ONCE = 2048, 512, 64
MOST_TRANSITIONS, MOST_BYTES = 50_000, 256 * 2**20  # of the episodes that the windows come from, but at least one
_SEED = 0  # not the run's, so that the losses of different runs can be compared
_GROUP = "validation"


class Validation:
    """`episodes` are in training units. A checkpoint holds them, which is one reason why they are few."""

    def __init__(self, episodes: Offline, engine: Engine) -> None:
        _require_a_loss(engine)
        self.episodes, self.agent, self.device = episodes, engine.agent, engine.mode.device
        self.store = Store.from_dataset(episodes, self.device, copy=False)
        count = WINDOWS_WITH_IMAGES if has_image(engine.task.spec().observation_space) else WINDOWS
        starts = episodes.live.nonzero()[:, 0]
        chosen = torch.randperm(len(starts), generator=torch.Generator().manual_seed(_SEED))[:count]
        self.slots = starts[chosen.sort().values].to(self.device)
        self.fingerprint = 0  # tells these episodes from others
        for x in tree_leaves((episodes.obs, episodes.action, episodes.live)):
            self.fingerprint = zlib.crc32(x.contiguous().numpy().data, self.fingerprint)

    @classmethod
    def of(cls, dataset: OfflineDataset, engine: Engine) -> Self:
        """With only as many of the dataset's episodes as the limits allow, chosen at random."""
        task = engine.task
        most = min(MOST_TRANSITIONS, MOST_BYTES / row_bytes(example_of(task.spec().observation_space)))
        if len(dataset) > most and dataset.num_episodes > 1:
            dataset, _ = dataset.split(most / len(dataset), seed=_SEED)
        return cls(_in_training_units(dataset, task), engine)

    @classmethod
    def saved_in(cls, archive: Archive, engine: Engine) -> Self | None:
        packed = archive.manifest["trainer"].get("validation")
        return None if packed is None else cls(Offline(*unpack(packed, archive.read(_GROUP))), engine)

    def state(self) -> tuple[Any, dict[str, dict[str, Tensor]]]:
        """A JSON value for the manifest, and a group of tensors."""
        tensors: dict[str, Tensor] = {}
        return pack(tuple(self.episodes), tensors), {_GROUP: tensors}

    @torch.no_grad()
    def loss(self) -> float:
        """The agent is in `eval()` mode here, as it is everywhere outside an update."""
        generator, losses = Rng(_SEED, self.device).generator, []
        with NetworkRng(_SEED, self.device).as_global():
            for slots in self.slots.split(ROWS_AT_ONCE):
                rows = self.agent.validation_loss(self.store, slots, generator)
                losses.append(checked_result(rows, slots.shape, "validation_loss"))
        return float(torch.cat(losses).double().mean())


def require_held_out(validation: object, dataset: object) -> None:
    remedy = "Hold some episodes out: dataset, validation = dataset.split(0.9)."
    if not isinstance(validation, OfflineDataset | None):
        raise SettingError(f"validation must be an OfflineDataset, not {validation!r:.80}. {remedy}")
    if validation is not None and dataset is None:
        raise SettingError("validation measures pretraining, which needs a dataset. Give dataset= too.")
    if validation is not None and validation is dataset:
        raise SettingError(f"validation is the dataset that the run learns from, so it would show nothing. {remedy}")


def _require_a_loss(engine: Engine) -> None:
    if type(engine.agent).validation_loss is Agent.validation_loss:
        raise SettingError(
            f"{type(engine.updater.algorithm).__name__} has no validation loss. Leave validation out, and choose the "
            "best policy with eval_every. An agent of your own may define validation_loss(store, slots, generator)."
        )


def _in_training_units(dataset: OfflineDataset, task: Task) -> Offline:
    """Without an environment, the action bounds may be those of the training episodes, which others can pass."""
    own, bounds = dataset.action_space, task.action_space
    clips = not task.has_env and isinstance(own, Box) and isinstance(bounds, Box) and own.shape == bounds.shape
    episodes = dataset.for_training(
        task.observation_space, own if clips else bounds, task.image_layout, task.input_rules
    )
    if not clips or own == bounds:
        return episodes
    cpu = torch.device("cpu")
    return episodes._replace(action=ActionCodec(bounds, cpu).encode(ActionCodec(own, cpu).decode(episodes.action)))
