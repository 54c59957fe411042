"""No module leads back to itself, even by an import in a function or under TYPE_CHECKING.

import-linter's `acyclic_siblings` takes each package for one module, and would miss a cycle through
an `__init__.py`.
"""

from graphlib import CycleError, TopologicalSorter

import grimp

from tests.project.test_lint import SETTINGS


def cycle(*packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    importers = {
        module: graph.find_modules_that_directly_import(module) for module in graph.modules
    }
    try:
        TopologicalSorter(importers).prepare()
    except CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


def test_the_packages_have_no_import_cycle():
    assert cycle(*SETTINGS["tool"]["importlinter"]["root_packages"]) is None


def test_a_planted_cycle_is_found_though_only_a_type_checker_would_follow_it(tmp_path, monkeypatch):
    (package := tmp_path / "planted").mkdir()
    (package / "__init__.py").write_text("from planted.lower import Lower")
    (package / "lower.py").write_text("if TYPE_CHECKING:\n    import planted")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(cycle("planted").split(" -> ")) == {"planted", "planted.lower"}
