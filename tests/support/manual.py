"""Reads the code out of the manual's pages."""

import re

from tests.conftest import ROOT


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def python_of(page):
    return [text for language, text in blocks(page) if language == "python"]
