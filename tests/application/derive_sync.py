"""Writes `perdure/sync/_derived/` from the async source: python -m tests.application.derive_sync

Each public function and method keeps its overloads, arguments and docstring, and its body calls
the async one. A class with async methods is derived too, if one of those returns it.
"""

import ast
import copy
import importlib.util
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = "perdure.sync._derived"
FOLDER = ROOT / PACKAGE.replace(".", "/")
COMMAND = "python -m tests.application.derive_sync"

STARTING_POINTS = {
    "perdure.client.client": ["Client"],
    "perdure.client.connecting": ["connect", "embedded"],
    "perdure.testing.harness": ["Harness"],
    "perdure.worker": ["Worker"],
}
# Users only receive the others.
CONSTRUCTED = ("Client", "Harness", "Worker")

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
ITERATOR = re.compile(r"Async(?:Iterator|Iterable|Generator)\[(.*?)(?:, None)?\]")
HEADER = """\
from __future__ import annotations
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self, cast
from perdure.sync._calls import call, relayed
from perdure.sync._wrapping import Blocking, Entered, Items, unwrapped, wrapped
"""
WITH_BLOCK = """\
def __enter__(self) -> Self:
    self._entered = Entered(self._async)
    return self
def __exit__(self, *exception: object) -> None:
    self._entered.leave(*exception)
"""


class Source:
    """An async module: what it defines, and where each name that it uses comes from."""

    def __init__(self, module):
        self.module = module
        self.defined, self.origins, self.lazy = {}, {}, set()
        for statement in ast.parse(Path(importlib.util.find_spec(module).origin).read_text()).body:
            if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
                self.lazy.update(name for each in statement.body for name in self._note(each))
            else:
                self._note(statement)

    def _note(self, statement):
        """An origin is (module, name). That of a plain `import` has no module."""
        match statement:
            case ast.ImportFrom(module=module, names=names):
                found = {each.asname or each.name: (module, each.name) for each in names}
            case ast.Import(names=names):
                found = {e.asname or e.name.partition(".")[0]: (None, e.name) for e in names}
            case (
                ast.ClassDef(name=name)
                | ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                self.defined[name] = statement
                found = {name: (self.module, name)}
            case _:
                found = {}
        self.origins |= found
        return found


source_of = cache(Source)


def unquoted(annotation):
    """The text of an annotation, without the quotes of its forward references."""

    class Unquote(ast.NodeTransformer):
        def visit_Subscript(self, node):
            return node if ast.unparse(node.value) == "Literal" else self.generic_visit(node)

        def visit_Constant(self, node):
            return ast.parse(node.value, mode="eval").body if type(node.value) is str else node

    return ast.unparse(Unquote().visit(copy.deepcopy(annotation)))


def names_in(text):
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def is_public(function):
    return isinstance(function, FUNCTIONS) and not function.name.startswith("_")


def is_async_class(module, name):
    if not (module or "").startswith("perdure."):
        return False
    cls = source_of(module).defined.get(name)
    return isinstance(cls, ast.ClassDef) and any(
        is_public(each)
        and (isinstance(each, ast.AsyncFunctionDef) or ITERATOR.fullmatch(unquoted(each.returns)))
        for each in cls.body
    )


class Writer:
    """Writes the blocking module for one async module."""

    def __init__(self, module):
        self.source = source_of(module)
        self.needs = set()
        """The async classes that it refers to, each as (module, name)."""

    def module(self, names):
        definitions = [each for name, each in self.source.defined.items() if name in names]
        body = "\n".join(
            self._class(each) if isinstance(each, ast.ClassDef) else self._function(each)
            for each in definitions
        )
        own = ", ".join(f"{name} as _{name}" for name in sorted(names))
        used = sorted(names_in(body) & self.source.origins.keys() - names)
        lazy = [self._import(name) for name in used if self._is_lazy(name)]
        return "\n".join(
            [
                f'"""`{self.source.module}`, blocking.\n',
                f'Written by `{COMMAND}`. Do not edit.\n"""',
                HEADER,
                f"from {self.source.module} import {own}",
                *(self._import(name) for name in used if not self._is_lazy(name)),
                *(["if TYPE_CHECKING:", *(f"    {line}" for line in lazy)] if lazy else []),
                body,
            ]
        )

    def _is_lazy(self, name):
        return name in self.source.lazy

    def _import(self, name):
        module, original = origin = self.source.origins[name]
        if origin in self.needs:
            module = f"{PACKAGE}.{module.rpartition('.')[2]}"
        alias = "" if original.partition(".")[0] == name else f" as {name}"
        return f"from {module} import {original}{alias}" if module else f"import {original}{alias}"

    def _async_classes(self, annotation):
        """The names of the async classes in an annotation. They are derived too."""
        names = names_in(annotation) & self.source.origins.keys()
        found = sorted(name for name in names if is_async_class(*self.source.origins[name]))
        self.needs.update(self.source.origins[name] for name in found)
        return found

    def _class(self, cls):
        bases = [ast.unparse(base) for base in cls.bases]
        if not [base for base in bases if self._async_classes(base)]:
            bases.insert(0, "Blocking")
        generic = [base.removeprefix("Generic") for base in bases if base.startswith("Generic[")]
        lines = [self._docstring(cls), f"_async: _{cls.name}{''.join(generic)}"]
        for each in cls.body:
            if is_public(each):
                lines.append(self._function(each, cls))
            elif getattr(each, "name", None) == "__init__":
                lines += [self._function(each, cls)] if cls.name in CONSTRUCTED else []
                lines += self._attributes(each)
            elif getattr(each, "name", None) == "__aenter__":
                lines.append(WITH_BLOCK)
        return f"class {cls.name}({', '.join(bases)}, of=_{cls.name}):\n{indented(lines)}"

    def _attributes(self, init):
        """A public attribute becomes a property. Its type is its own, its argument's, or Any."""
        given = {each.arg: each.annotation for each in [*init.args.args, *init.args.kwonlyargs]}
        for statement in init.body:
            match statement:
                case ast.AnnAssign(target=target, annotation=annotation):
                    pass
                case ast.Assign(targets=[target], value=value):
                    annotation = given.get(ast.unparse(value))
                case _:
                    continue
            if public := re.fullmatch(r"self\.([a-z]\w*)", ast.unparse(target)):
                name, kind = public[1], unquoted(annotation) if annotation else "Any"
                yield f"@property\ndef {name}(self) -> {kind}:\n    return self._async.{name}"
                yield (
                    f"@{name}.setter\ndef {name}(self, value: {kind}) -> None:\n"
                    f"    self._async.{name} = value"
                )

    def _function(self, function, cls=None):
        decorators = [ast.unparse(each) for each in function.decorator_list]
        known = {"overload", "property", f"{function.name}.setter"}
        assert known.issuperset(decorators), f"Teach {__file__} the decorators of {function.name}."
        returns = unquoted(function.returns)
        if items := ITERATOR.fullmatch(returns):
            returns = f"Generator[{items[1]}, None, None]"
        assert not re.search(r"\b(Async|Awaitable|Coroutine)", returns), f"Cannot wrap {returns}."
        body = ["..."]
        if "overload" not in decorators:
            body = [self._docstring(function), *self._body(function, cls, decorators, returns)]
        head = f"def {function.name}({ast.unparse(function.args)}) -> {returns}:"
        return "\n".join([*(f"@{each}" for each in decorators), head, indented(body)])

    def _body(self, function, cls, decorators, returns):
        target = f"self._async.{function.name}" if cls else f"_{function.name}"
        if overloaded := cls and "overload" in self._decorators_of(function.name, cls):
            # The widest arguments may fit none of the overloads.
            target = f'cast("Any", self._async).{function.name}'
        arguments = ", ".join(self._arguments(function.args))
        if function.name == "__init__":
            return [f"self._async = _{cls.name}({arguments})"]
        if f"{function.name}.setter" in decorators:
            return [f"{target} = {arguments}"]
        value = target if "property" in decorators else f"{target}({arguments})"
        classes = self._async_classes(returns)
        # Importing a derived class is what makes `wrapped` know it.
        imports = [f"{self._import(name)}  # noqa: F401" for name in classes if self._is_lazy(name)]
        wraps = bool(classes) or "Self" in names_in(returns)
        if ITERATOR.fullmatch(unquoted(function.returns)):
            return [*imports, f"return Items({value}{', wrap=True' if wraps else ''})"]
        if isinstance(function, ast.AsyncFunctionDef):
            value = f"call({value})"
        if wraps or overloaded:
            result = "wrapped(result)" if wraps else "result"
            return [*imports, f"result = {value}", f'return cast("{returns}", {result})']
        return [value if returns == "None" else f"return {value}"]

    def _decorators_of(self, name, cls):
        variants = [each for each in cls.body if getattr(each, "name", None) == name]
        return [ast.unparse(decorator) for each in variants for decorator in each.decorator_list]

    def _arguments(self, arguments):
        def passed(argument):
            kind = unquoted(argument.annotation)
            if re.fullmatch(r"Callable\[.*, (object|None)\]( \| None)?", kind):
                return f"relayed({argument.arg})"
            return f"unwrapped({argument.arg})" if self._async_classes(kind) else argument.arg

        yield from (passed(e) for e in [*arguments.posonlyargs, *arguments.args] if e.arg != "self")
        yield from [f"*{arguments.vararg.arg}"] if arguments.vararg else []
        yield from (f"{each.arg}={passed(each)}" for each in arguments.kwonlyargs)
        yield from [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []

    def _docstring(self, node):
        text = (ast.get_docstring(node) or "").replace("async with", "with").replace("await ", "")
        ending = "\n" if "\n" in text else ""
        return text and f'"""{text}{ending}"""'


def indented(parts):
    return "\n".join(f"    {line}" for part in parts for line in part.splitlines())


def tidied(file, text):
    """Drops unused imports, sorts the rest and formats it, as `make lint` wants it."""
    for command in (["check", "--fix-only", "--select=F401,F811,I,UP037"], ["format"]):
        text = subprocess.check_output(
            [sys.executable, "-m", "ruff", *command, "-q", f"--stdin-filename={FOLDER / file}"],
            input=text,
            text=True,
            cwd=ROOT,
        )
    return text


def derive(starting_points=STARTING_POINTS):
    """The text of each derived module, by its file's name."""
    wanted = {(module, name) for module, names in starting_points.items() for name in names}
    while True:
        writers = {module: Writer(module) for module, _ in wanted}
        texts = {
            f"{module.rpartition('.')[2]}.py": writer.module({n for m, n in wanted if m == module})
            for module, writer in writers.items()
        }
        assert len(texts) == len(writers), "Two async modules have the same last name."
        if not (more := {need for each in writers.values() for need in each.needs} - wanted):
            return {file: tidied(file, text) for file, text in texts.items()}
        wanted |= more


def committed():
    return {file.name: file.read_text() for file in FOLDER.glob("[!_]*.py")}


if __name__ == "__main__":
    derived = derive()
    for file in committed().keys() - derived.keys():
        (FOLDER / file).unlink()
    for file, text in derived.items():
        (FOLDER / file).write_text(text)
