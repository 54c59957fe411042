"""The `--label` flag."""

from typing import Annotated

import typer

from perdure.cli import output

_METAVAR = "NAME=VALUE"

NewLabels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar=_METAVAR, help="By which the run is found. Repeatable."),
]
WithLabels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar=_METAVAR, help="Only with this label. Repeatable."),
]


def labels_in(given: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in given or ():
        name, _, value = each.partition("=")
        if not value:
            shown = output.one_line(each, 40)
            raise typer.BadParameter(
                f"--label takes {_METAVAR}, such as order=1234, not '{shown}'."
            )
        if labels.setdefault(name, value) != value:
            raise typer.BadParameter(
                f"a run has one value for the label '{output.one_line(name)}'."
            )
    return labels


def in_words(labels: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())
