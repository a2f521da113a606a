"""Plots, statistics, videos and timings of runs."""
