"""The best policy of a run so far."""

import math

from torch import Tensor

from hotloop.io.archive import MANIFEST, Archive
from hotloop.io.run_folder import BEST, RunFolder
from hotloop.policies import Policy
from hotloop.policies.policy import new_policy, read_weights

_GROUP = "best"


class Best:
    """Its weights lie in the run's folder. Without a folder they stay in the host's memory, and in each checkpoint."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy  # the trainer's, which follows its weights
        self.score = -math.inf  # an evaluation's return, or else minus the validation loss
        self._weights: dict[str, Tensor] | None = None

    def offer(self, score: float, folder: RunFolder | None) -> None:
        """Keep the policy as it is now, if it beats the best."""
        if score > self.score:
            if folder:
                self.policy.save(folder.claim(BEST))
            else:
                self._weights = {k: x.to("cpu", copy=True) for k, x in self.policy.controller.state_dict().items()}
            self.score = score

    def copy(self, folder: RunFolder | None) -> Policy | None:
        is_saved = folder is not None and BEST in folder.own and (folder.path / BEST / MANIFEST).exists()
        if self.score == -math.inf or not (is_saved or self._weights):
            return None
        own = self.policy
        best = new_policy(own.algorithm, own.task, own.device)
        if folder is not None and is_saved:
            read_weights(Archive(folder.path / BEST), best.controller)
        else:
            best.controller.load_state_dict(self._weights or {})
        return best.with_options(capture=own.graphs.graph_type or False)

    def groups(self) -> dict[str, dict[str, Tensor]]:
        """For a checkpoint."""
        return {} if self._weights is None else {_GROUP: self._weights}

    def restore(self, archive: Archive, folder: RunFolder | None) -> None:
        """A score whose weights were left behind in a folder does not count."""
        if folder is None and _GROUP not in archive.manifest["groups"]:
            return
        self.score = float(archive.manifest["trainer"]["best"])
        if folder is None:
            self._weights = archive.read(_GROUP)
