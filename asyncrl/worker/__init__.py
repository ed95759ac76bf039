"""The processes that hold envs: training workers, the evaluator and the checker."""
