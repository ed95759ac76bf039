"""Supervised envs for the user's own trainer.

The user's thread (`env`, `pool`) sends requests straight to the workers (`service`, `hosts/`), each over its `line`,
and reads observations from shared memory (`buffers`). A second thread (`supervisor`, `handle`) keeps the workers alive
as a run does, and tells the user's thread of each fault. A request for an env ends in one of three ways: a reply, a
reply that names it as failed together with a report from the supervisor, or the loss of its worker.
"""
