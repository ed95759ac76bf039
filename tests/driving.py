"""Collecting rollouts in this process, through the real drivers and writer, with a scripted policy."""

from dataclasses import replace

import numpy as np

import asyncrl
from asyncrl.context import Context
from asyncrl.envs.actions import random_raw_action
from asyncrl.envs.drivers.coroutine import CoroutineDriver
from asyncrl.envs.drivers.plain import PlainDriver
from asyncrl.envs.drivers.vector import VectorDriver
from asyncrl.envs.goals import Goals
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import EnvRules
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.rollout.data import Shapes, allocate, gather
from asyncrl.rollout.writer import OpenColumns, RolloutWriter


def local(source, render=False, **settings):
    context = Context.create(asyncrl.Config(env={"id": source, **settings}), 0)
    return LocalEnvs(Heartbeat(), replace(context.recipe, render=render), context.seeds)


class RandomActor:
    def __init__(self, spaces):
        self.spaces, self.random = spaces, np.random.default_rng(0)

    def act(self, obs, state, envs):
        masks = obs[-1] if self.spaces.mask else [None] * len(envs)
        raw = np.concatenate([random_raw_action(self.spaces, mask, self.random) for mask in masks])
        return raw, np.zeros((len(envs), 0), "float32"), state, 1


def fail(notice):
    raise SystemExit(notice.fault.report())


def collect(envs, count, steps, notify=fail, relabel=False):
    """One rollout of `count` columns. By default, any fault fails the test."""
    first = envs.open(0)
    spaces, coroutine = first[0].spaces, first[0].built.coroutine
    kind = CoroutineDriver if coroutine else VectorDriver if envs.maker.recipe.vector else PlainDriver
    driver = kind(envs, range(count), spaces, EnvRules(60, 60, 60, 0), notify)
    driver.start(first)
    try:
        driver.build(until_all_are_up=True)
        shapes = Shapes(spaces.obs_specs, len(spaces.choices) + spaces.continuous, 0, 0, {})
        shapes = replace(shapes, hindsight=Goals(spaces).row.itemsize) if relabel else shapes
        full = allocate(shapes, steps, count)
        writer = RolloutWriter(OpenColumns(shapes, steps, count, np.zeros), full, range(count), driver.obs)
        driver.attach(writer, RandomActor(spaces), lockstep=True)
        writer.take_slot(range(count))
        driver.fill()
    finally:
        driver.stop()
        envs.close()
        if coroutine:
            envs.loop.close()
    return gather(full, range(count))
