"""Finds the strategies that a TARGET names: file.py, file.py:name, module or module:name."""

import importlib
import importlib.util
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from perdure.cli import inputs
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, PerdureError

if TYPE_CHECKING:
    from perdure_strategies.agents.models import Model
    from perdure_strategies.graph.builder import Graph
    from perdure_strategies.graph.program import Program

AnyGraph: TypeAlias = "Graph[Any, Any]"

logger = logging.getLogger("perdure.cli")

SOURCE_BYTES = 16 * limits.MB

loaded: list[str] = []  # The files and modules that were asked for.
_folders: list[str] = []  # The folders of the files loaded so far.


def load_targets(targets: Iterable[str], *, quiet: bool = False) -> list[AnyGraph]:
    """Loads the targets. One with no `:name` gives all its strategies except nested ones, and the
    children that they start. Unless `quiet`, it logs each child that is left out."""
    named = {target: list(_named(target).values()) for target in targets}
    found = list(dict.fromkeys(graph for graphs in named.values() for graph in graphs))
    for target, graphs in named.items():
        if not parted(target)[1]:
            _add_children(found, graphs, _top_level(target).values())
    names = {graph.name for graph in found}
    left = {(g.name, _name_of(c)): None for g in found for c in _children(g) if not quiet}
    for parent, child in (pair for pair in left if pair[1] not in names):
        message = "'%s' starts runs of '%s', which is not among these strategies."
        logger.warning(message, parent, child)
    return found


def load_family(target: str) -> list[AnyGraph]:
    """The one strategy that is no other's child, then each of its children that TARGET has."""
    found = _named(target)
    started = {_name_of(c) for g in found.values() for c in _children(g) if _name_of(c) != g.name}
    family = [_only(target, {k: g for k, g in found.items() if g.name not in started} or found)]
    _add_children(family, list(family), _top_level(target).values())
    return family


def load_listener(target: str) -> AnyGraph:
    """The one strategy that takes events."""
    found = _named(target)
    keyed = {k: g for k, g in found.items() if any(getattr(n, "key", None) for n in _nodes(g))}
    return _only(target, keyed or found)


def load_one(target: str) -> AnyGraph:
    return _only(target, _named(target))


def _only(target: str, found: dict[str, AnyGraph]) -> AnyGraph:
    if len(found) > 1:
        raise InvalidValue(
            f"{target} has several strategies: {', '.join(found)}. "
            f"Name one, as in {target}:{next(iter(found))}."
        )
    return next(iter(found.values()))


def load_models(targets: Iterable[str]) -> "list[Model]":
    """The models that the targets' strategies name, and those at the top level of their modules.

    The second kind are those that a function given as `model=` is likely to choose from.
    """
    from perdure_strategies.agents.models import Model

    models: list[Model] = []
    for target in targets:
        module = _load(parted(target)[0])
        for graph in _named(target).values():
            models += [m for each in (graph, *_bodies(graph, {graph})) for m in each._models]
        for value in vars(module).values():
            value = list(value.values()) if isinstance(value, dict) else value
            held = value if isinstance(value, list | tuple) else [value]
            models += [each for each in held if isinstance(each, Model)]
    return models


def compiled(strategies: list[AnyGraph]) -> "list[Program]":
    """Compiles strategies. Call it before opening the client, so a faulty one starts no server."""
    from perdure_strategies.graph.compiler import programs_by_name

    return [program for each in programs_by_name(strategies).values() for program in each]


def names_python_file(target: str) -> bool:
    return target.endswith(".py") or ".py:" in target


def is_target(name: str) -> bool:
    """For an argument that may also be a strategy's name."""
    return names_python_file(name) or ":" in name


def parted(target: str) -> tuple[str, str]:
    """A target's file or module, and the name after its colon."""
    source, colon, name = target.rpartition(":")
    if not colon or os.path.isfile(target) or "/" in name or "\\" in name:
        return target, ""
    return source, name


def _top_level(target: str) -> dict[str, AnyGraph]:
    from perdure_strategies.graph.builder import Graph

    return {k: v for k, v in vars(_load(parted(target)[0])).items() if isinstance(v, Graph)}


def _named(target: str) -> dict[str, AnyGraph]:
    (source, name), found = parted(target), _top_level(target)
    if not found:
        raise InvalidValue(f"{source} has no Strategy at its top level.")
    if name:
        # The name may be the variable's or the strategy's own.
        chosen = found.get(name) or next((g for g in found.values() if g.name == name), None)
        if chosen is None:
            raise InvalidValue(f"{source} has no strategy '{name}'. It has: {', '.join(found)}.")
        return {name: chosen}
    inner = {body for graph in found.values() for body in _bodies(graph, {graph})}
    # One strategy may be the body of a block here, and a child there.
    started = [child for graph in found.values() for child in _children(graph)]
    inner = {body for body in inner if body not in started and body.name not in started}
    outer = {graph: key for key, graph in found.items() if graph not in inner}
    return {key: graph for graph, key in outer.items()} or found


def _bodies(graph: AnyGraph, seen: set[AnyGraph]) -> Iterator[AnyGraph]:
    for node in graph._nodes:
        body = getattr(node, "body", None)
        if body is not None and hasattr(body, "_nodes") and body not in seen:
            seen.add(body)
            yield body
            yield from _bodies(body, seen)


def _nodes(graph: AnyGraph) -> Iterator[object]:
    return (node for each in (graph, *_bodies(graph, {graph})) for node in each._nodes)


def _children(graph: AnyGraph) -> "list[AnyGraph | str]":
    """What its `child` nodes were given. The compiler reports whatever is neither of these."""
    from perdure_strategies.graph.builder import Graph
    from perdure_strategies.graph.nodes import Child

    given = (node.strategy for node in _nodes(graph) if isinstance(node, Child))
    return [each for each in given if isinstance(each, Graph | str)]


def _name_of(child: "AnyGraph | str") -> str:
    return child if isinstance(child, str) else child.name


def _add_children(found: list[AnyGraph], parents: list[AnyGraph], near: Iterable[AnyGraph]) -> None:
    """Adds to `found` what `parents` start, at any depth. A mere name is looked up in `near`."""
    pending, near = list(parents), list(near)
    while pending:
        for child in _children(pending.pop()):
            for graph in (
                [g for g in near if g.name == child] if isinstance(child, str) else [child]
            ):
                if not any((g.name, g.version) == (graph.name, graph.version) for g in found):
                    found.append(graph)
                    pending.append(graph)


def _load(source: str) -> ModuleType:
    is_module = all(map(str.isidentifier, source.split("."))) and not source.endswith(".py")
    loaded.append(source)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(source) if is_module else _load_file(source)
    except PerdureError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InvalidValue(
                f"There is no module '{source}'. TARGET is file.py, module or module:name."
            ) from None
        cause = f"{type(error).__name__}: {error}{place_of(error)}"
        raise InvalidValue(f"Cannot load {source}: {cause}") from error


def place_of(error: BaseException) -> str:
    """The last line of the user's own code that the error went through."""
    packages = (m for name, m in list(sys.modules.items()) if name.startswith("perdure"))
    folders = (folder for package in packages for folder in getattr(package, "__path__", ()))
    ours = (sys.prefix, sys.base_prefix, "<", *(f"{folder}{os.sep}" for folder in folders))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    return f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""


class _Loader(SourceFileLoader):
    """Reads source in UTF-8, 16 or 32, and skips the bytecode cache, which may be stale."""

    def get_code(self, fullname: str) -> CodeType:
        data = inputs.read_bytes(self.path, most=SOURCE_BYTES)
        source = inputs.decoded(data, self.path) if b"\0" in data[:8] else data
        return compile(source, self.path, "exec", dont_inherit=True)


def _load_file(source: str) -> ModuleType:
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        raise InvalidValue(f"There is no file {source}. TARGET is file.py, module or module:name.")
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    _look_first_in(str(path.parent))
    name = _free_name(path)
    loader = _Loader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _free_name(path: Path) -> str:
    """The name that `import` would give the file, with a number if another module has that."""
    packages = list(itertools.takewhile(lambda p: (p / "__init__.py").is_file(), path.parents))
    if packages and str(packages[-1].parent) not in sys.path:
        sys.path.append(str(packages[-1].parent))
    stem = ".".join([*(p.name for p in reversed(packages)), path.stem.replace(".", "_")])
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(n for n in names if n not in sys.modules and n not in sys.stdlib_module_names)


def _look_first_in(folder: str) -> None:
    """Lets a file import its sibling modules, even if an earlier target's had the same names."""
    others = [other for other in _folders if other != folder]
    for top in {name.partition(".")[0] for name in sys.modules} if others else ():
        theirs, ours = PathFinder.find_spec(top, others), PathFinder.find_spec(top, [folder])
        if theirs and ours and theirs.origin == getattr(sys.modules.get(top), "__file__", ""):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                # Pydantic finds a model's module by name, so the old module gets a new name.
                _rename(sys.modules.pop(name), f"{name}_of_target_{len(_folders)}")
    _folders.append(folder)
    sys.path.insert(0, folder)


def _rename(module: ModuleType, name: str) -> None:
    for value in vars(module).values():
        if isinstance(value, type) and value.__module__ == module.__name__:
            value.__module__ = name
    sys.modules[name] = module
