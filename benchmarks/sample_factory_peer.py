"""Time Sample Factory on the `slow` workload, and print its steps per second. It needs an environment of its own:

python3 -m venv /tmp/sf && /tmp/sf/bin/pip install sample-factory
/tmp/sf/bin/python -m benchmarks.sample_factory_peer WORKERS SECONDS
"""

import sys
import tempfile
import time

from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.envs import SlowCartPole


def make(*_, **__):
    return SlowCartPole()


class Stopwatch(AlgoObserver):
    def __init__(self, seconds):
        self.seconds, self.marks = seconds, []

    def on_training_step(self, runner, _):
        self.marks.append((time.monotonic(), runner.env_steps.get(0, 0)))
        if self.marks[-1][0] - self.marks[0][0] > self.seconds:
            runner.cfg.train_for_env_steps = 0


def main(workers, seconds):
    register_env("slow", make)
    with tempfile.TemporaryDirectory() as folder:
        words = f"""--env slow --train_dir {folder} --device cpu --num_workers {workers} --worker_num_splits 1
            --num_envs_per_worker {32 // int(workers)} --rollout 64 --batch_size 512 --num_batches_per_epoch 4
            --num_epochs 4 --use_rnn False --encoder_mlp_layers 64 64 --nonlinearity tanh
            --actor_critic_share_weights False --decorrelate_experience_max_seconds 0""".split()
        _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
        runner.register_observer(stopwatch := Stopwatch(float(seconds)))
        runner.init()
        runner.run()
    (start, before), (end, after) = stopwatch.marks[len(stopwatch.marks) // 5 + 1], stopwatch.marks[-1]
    print((after - before) / (end - start))


if __name__ == "__main__":
    main(*sys.argv[1:])
