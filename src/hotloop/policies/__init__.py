"""Policies outside training: acting, evaluating, recording, exporting and importing."""

from hotloop.policies.evaluation import Evaluation, evaluate
from hotloop.policies.importers import import_sample_factory
from hotloop.policies.policy import Policy, load_policy
from hotloop.policies.recording import record

__all__ = ["Evaluation", "Policy", "evaluate", "import_sample_factory", "load_policy", "record"]
