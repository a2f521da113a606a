"""Checks that an agent is fit for CUDA graphs, on a machine with no GPU."""

from hotloop.testing.checks import check_agent

__all__ = ["check_agent"]
