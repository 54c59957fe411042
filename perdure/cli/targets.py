"""Finds the strategies that a TARGET names: file.py, file.py:name, module or module:name."""

import importlib
import importlib.util
import itertools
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

SOURCE_BYTES = 16 * limits.MB

loaded: list[str] = []  # The files and modules that were asked for.
_folders: list[str] = []  # The folders of the files loaded so far.


def load_targets(targets: Iterable[str]) -> list[AnyGraph]:
    """Loads the targets. One with no `:name` gives all its strategies except nested ones."""
    return list(dict.fromkeys(graph for target in targets for graph in _named(target).values()))


def load_one(target: str) -> AnyGraph:
    found = _named(target)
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
        module = _load(_parted(target)[0])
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


def _parted(target: str) -> tuple[str, str]:
    """A target's file or module, and the name after its colon."""
    source, colon, name = target.rpartition(":")
    if not colon or os.path.isfile(target) or "/" in name or "\\" in name:
        return target, ""
    return source, name


def _named(target: str) -> dict[str, AnyGraph]:
    from perdure_strategies.graph.builder import Graph

    source, name = _parted(target)
    found = {k: v for k, v in vars(_load(source)).items() if isinstance(v, Graph)}
    if not found:
        raise InvalidValue(f"{source} has no Strategy at its top level.")
    if name:
        # The name may be the variable's or the strategy's own.
        chosen = found.get(name) or next((g for g in found.values() if g.name == name), None)
        if chosen is None:
            raise InvalidValue(f"{source} has no strategy '{name}'. It has: {', '.join(found)}.")
        return {name: chosen}
    inner = {body for graph in found.values() for body in _bodies(graph, {graph})}
    outer = {graph: key for key, graph in found.items() if graph not in inner}
    return {key: graph for graph, key in outer.items()} or found


def _bodies(graph: AnyGraph, seen: set[AnyGraph]) -> Iterator[AnyGraph]:
    for node in graph._nodes:
        body = getattr(node, "body", None)
        if body is not None and hasattr(body, "_nodes") and body not in seen:
            seen.add(body)
            yield body
            yield from _bodies(body, seen)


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
        cause = f"{type(error).__name__}: {error}{_place(error)}"
        raise InvalidValue(f"Cannot load {source}: {cause}") from error


def _place(error: BaseException) -> str:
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
