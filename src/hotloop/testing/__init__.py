"""Checks that an agent is fit for CUDA graphs, on a machine with no GPU."""

from hotloop.testing.checks import check_agent
from hotloop.testing.launches import count_launches

__all__ = ["check_agent", "count_launches"]
