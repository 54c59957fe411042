"""The trails that a completed run of a shape may have left, as a regular expression."""

import re


def fits(root, names):
    return re.fullmatch(_row(root.inside), "".join(f"{name} " for name in names)) is not None


def _row(parts):
    return "".join(map(_part, parts))


def _part(part):
    inside, signed = _row(part.inside), f"{part.name} "
    least = 0 if part.timed else part.items
    passed = {
        "sleep": "",
        "child": signed * part.awaited,
        "approval": inside,
        "shared": inside,
        "parallel": inside,
        "loop": f"({inside}{signed}){{2}}",
        "subgraph": rf"\( {inside}\) ",
        "map": rf"(\( {inside}\) ){{{least},{part.items}}}",
    }.get(part.kind, signed)
    if not part.handled or part.kind == "loop":
        return passed
    # What was done before a block failed, or before a yes was asked for again, stays in the state.
    begun = "(?:\\S+ )*?" if part.kind == "shared" else ""
    if part.kind == "approval":
        begun = f"({_row(part.inside[:-1])})?"
    return f"({passed}|{begun}{part.name}! )"
