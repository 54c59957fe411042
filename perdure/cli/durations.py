"""Reads a length of time from a flag."""

import re

import typer

UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


def seconds(given: str, flag: str) -> float:
    if not (parts := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", given)):
        raise typer.BadParameter(f"{flag} takes seconds, or a number and m, h or d, such as 15m.")
    return round(float(parts[1]) * UNITS[parts[2] or "s"], 6)
