# For the edit-and-run loop: one set of inputs and the fewest rounds, so speedups have wide intervals.
trials: 1
timeout: 30
min_rounds: 3
max_rounds: 3
timing_budget_s: 0.1
