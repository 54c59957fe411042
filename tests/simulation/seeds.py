"""Runs the storm that a seed stands for: one run, one run in an application, or a crowd."""

from tests.simulation import schedule
from tests.simulation.application import ApplicationSchedule
from tests.simulation.crowd import CROWD, Crowd
from tests.simulation.schedule import APPLICATION, Schedule


async def simulate(seed):
    kind = Crowd if seed >= CROWD else ApplicationSchedule if seed >= APPLICATION else Schedule
    return await schedule.simulate(seed, kind)
