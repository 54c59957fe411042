"""A file in which nodes note what they do, so that another process can count and time it."""

import os
import time
from typing import NamedTuple


class Entry(NamedTuple):
    who: str
    what: str
    pid: int
    at: float


def note(path, who, what):
    with open(path, "a") as diary:
        diary.write(f"{who} {what} {os.getpid()} {time.time()}\n")


def read(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Entry(who, what, int(pid), float(at)) for who, what, pid, at in map(str.split, lines)]
