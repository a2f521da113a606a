"""Tables, plots, statistics, videos and timings of runs."""
