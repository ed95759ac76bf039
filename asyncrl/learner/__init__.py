"""The learner. `handle` is the supervisor's side, and `service` runs in the learner's process."""
