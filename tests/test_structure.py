"""The rules of the package's layout. Each check is also shown to refuse a sample package that breaks it."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest
from radon.visitors import ComplexityVisitor

import asyncguard

MAX_COMPLEXITY = 15
MAX_FILES = 20
FEATURES = ["_functions", "_http", "_bloom", "_background", "_sync", "_sql", "_verify", "_fleet", "_cli"]
# The command line builds a Cache, and so reaches Redis through that.
WITHOUT_REDIS = ["_core", "_keys", "_codec", *(name for name in FEATURES if name != "_cli")]
# The features that each may import. Any other it reaches through a port, which `_backend.py` fills.
MAY_USE = {
    "_keys": [],
    "_codec": [],
    "_sync": [],
    "_verify": [],
    "_background": [],
    "_fleet": [],
    "_bloom": ["_sync"],
    "_functions": ["_background", "_bloom", "_sync", "_verify"],
    "_http": ["_bloom", "_fleet", "_verify"],
    "_sql": ["_bloom", "_sync"],
}
CLIENT = "_redis.client"
CLIENT_MAY_IMPORT = [CLIENT, "_bounded", "_tokens", "_threads"]


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


class Package:
    """A package's source and its imports, counting those in functions and under TYPE_CHECKING."""

    def __init__(self, folder):
        self.name = folder.name
        self.folder = folder
        self.graph = grimp.build_graph(self.name, include_external_packages=True, cache_dir=None)
        self.own = sorted(module for module in self.graph.modules if is_within(module, [self.name]))
        for module in self.own:
            for imported in self.graph.find_modules_directly_imported_by(module):
                # Importing a.b.c also runs a/b/__init__.py, which grimp leaves out.
                while (imported := imported.rpartition(".")[0]) and not is_within(module, [imported]):
                    self.graph.add_import(importer=module, imported=imported)

    def modules(self, *parts):
        """Fails on a part that does not exist, or renaming a folder would switch its rule off."""
        packages = [f"{self.name}.{part}" for part in parts]
        assert set(packages) <= set(self.own), f"no such modules: {set(packages) - set(self.own)}"
        return {module for module in self.own if is_within(module, packages)}

    def direct_imports(self, importers, forbidden):
        return sorted(
            f"{importer} -> {imported}"
            for importer in importers
            for imported in self.graph.find_modules_directly_imported_by(importer) & forbidden
        )

    def import_chains(self, importers, forbidden):
        """For each importer, its shortest way to a forbidden module."""
        found = []
        for importer in sorted(importers):
            reached = sorted(self.graph.find_upstream_modules(importer) & forbidden)
            if chains := [self.graph.find_shortest_chain(importer, module) for module in reached]:
                found.append(" -> ".join(min(chains, key=len)))
        return found


def import_cycle(package):
    imports = {
        module: sorted(package.graph.find_modules_directly_imported_by(module)) for module in package.own
    }
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]  # each module imports the next
    return []


def imports_of_redis(package):
    redis = package.modules("_redis") | {"redis", "hiredis"}
    chains = package.import_chains(package.modules(*WITHOUT_REDIS), redis)
    return chains + package.direct_imports(package.modules("_cli"), redis)


def features_imported_by_the_core(package):
    return package.import_chains(package.modules("_core"), package.modules(*FEATURES))


def imports_between_features(package):
    found = []
    for part, allowed in MAY_USE.items():
        others = [feature for feature in FEATURES if feature not in (part, *allowed)]
        found += package.direct_imports(package.modules(part), package.modules(*others))
    return found


def caching_imported_by_the_client(package):
    caching = set(package.own) - package.modules(*CLIENT_MAY_IMPORT)
    return package.import_chains(package.modules(CLIENT), caching)


def complex_functions(package):
    found = []
    for path in sorted(package.folder.rglob("*.py")):
        # radon's own listing leaves out the methods of a class that is defined in a function.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                complexity = ComplexityVisitor.from_ast(node).functions[0].complexity
                if complexity > MAX_COMPLEXITY:
                    found.append(
                        f"{path.relative_to(package.folder).as_posix()}: {node.name} has {complexity}"
                    )
    return found


def crowded_folders(package):
    """A folder inside another has its own count."""
    files = (path for path in package.folder.rglob("*.*") if path.parent.name != "__pycache__")
    counts = Counter(path.parent.relative_to(package.folder.parent) for path in files)
    return [
        f"{folder.as_posix()} has {count}" for folder, count in sorted(counts.items()) if count > MAX_FILES
    ]


def files_missing_from_the_graph(package):
    """grimp may skip a folder with no __init__.py, and its imports would go unchecked."""
    paths = (path.relative_to(package.folder.parent).with_suffix("") for path in package.folder.rglob("*.py"))
    return sorted({".".join(path.parts).removesuffix(".__init__") for path in paths} - set(package.own))


def mistakes_in_the_map_of_the_core(package):
    """The files that its docstring leaves out, and those that it names but that are gone."""
    core = package.folder / "_core"
    named = set(re.findall(r"\w+\.py", (core / "__init__.py").read_text()))
    return sorted(named ^ {path.name for path in core.glob("[!_]*.py")})


CHECKS = [
    import_cycle,
    imports_of_redis,
    features_imported_by_the_core,
    imports_between_features,
    caching_imported_by_the_client,
    complex_functions,
    crowded_folders,
    files_missing_from_the_graph,
    mistakes_in_the_map_of_the_core,
]


@pytest.mark.parametrize("check", CHECKS)
def test_the_package_has_no(check):
    found = check(Package(Path(asyncguard.__file__).parent))
    assert not found, "\n".join(found)


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """Makes a package with the same folders as ours, all empty but for the given files."""

    def make(files):
        folders = ["", "_redis", "_redis/client", *WITHOUT_REDIS, *FEATURES]
        empty = ["_bounded.py", "_tokens.py", "_threads.py"]
        empty += [f"./{folder}/__init__.py" for folder in folders]
        for name, source in (dict.fromkeys(empty, "") | files).items():
            path = tmp_path / "sample" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return Package(tmp_path / "sample")

    return make


def test_a_package_that_keeps_the_rules_passes(sample):
    package = sample(
        {
            "__init__.py": "import sample._cache",
            "_cache.py": "import sample._redis.store, sample._http",
            "_cli/main.py": "import sample._cache",
            "_http/__init__.py": "import sample._http.page",
            "_http/page.py": "from sample._core import read",
            "_core/__init__.py": "'Start at read.py'",
            "_core/read.py": "import sample._keys",
            "_redis/store.py": "import sample._core.read, sample._redis.client.wire",
            "_redis/client/wire.py": "import redis, sample._tokens, sample._threads, sample._redis.client.b",
            "_redis/client/b.py": "",
        }
    )
    assert [found for check in CHECKS for found in check(package)] == []


@pytest.mark.parametrize(
    "source",
    [
        "import sample.a",
        "from . import a",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from sample.a import A",
        "def later():\n    from sample.a import A",
    ],
)
def test_a_cycle_is_refused(sample, source):
    package = sample({"a.py": "import sample.b", "b.py": "import sample.c", "c.py": source})
    assert import_cycle(package) == ["sample.a", "sample.b", "sample.c", "sample.a"]


def test_a_cycle_through_the_init_of_a_folder_is_refused(sample):
    package = sample({"a.py": "import sample.b.c", "b/__init__.py": "import sample.a", "b/c.py": ""})
    assert import_cycle(package) == ["sample.a", "sample.b", "sample.a"]


@pytest.mark.parametrize("folder", [*WITHOUT_REDIS, "_cli"])
@pytest.mark.parametrize("redis", ["redis", "hiredis", "sample._redis"])
def test_a_direct_import_of_redis_is_refused(sample, folder, redis):
    package = sample({f"{folder}/a.py": f"def later():\n    from {redis} import name"})
    assert imports_of_redis(package) == [f"sample.{folder}.a -> {redis}"]


def test_an_indirect_import_of_redis_is_refused(sample):
    package = sample({"_http/a.py": "import sample.b", "b.py": "from redis.asyncio import Redis"})
    assert imports_of_redis(package) == ["sample._http.a -> sample.b -> redis"]


@pytest.mark.parametrize("feature", FEATURES)
def test_the_core_may_not_import_a_feature(sample, feature):
    package = sample({"_core/a.py": "import sample.b", "b.py": f"import sample.{feature}"})
    assert features_imported_by_the_core(package) == [f"sample._core.a -> sample.b -> sample.{feature}"]


@pytest.mark.parametrize(
    ("part", "feature"), [("_functions", "_sql"), ("_keys", "_sql"), ("_http", "_functions")]
)
def test_a_feature_may_not_reach_into_another(sample, part, feature):
    package = sample({f"{part}/a.py": f"import sample.{feature}"})
    assert imports_between_features(package) == [f"sample.{part}.a -> sample.{feature}"]


@pytest.mark.parametrize("caching", ["sample", "sample._core", "sample._redis.store"])
def test_the_client_may_not_import_caching_code(sample, caching):
    package = sample({"_redis/client/a.py": f"import {caching}", "_redis/store.py": ""})
    assert caching_imported_by_the_client(package) == [f"sample._redis.client.a -> {caching}"]


@pytest.mark.parametrize(
    "template",
    [
        "def f(x): return {}",
        "class A:\n    async def f(x): return {}",
        "def outer():\n    def f(x): return {}",
        "def outer():\n    class A:\n        def f(x): return {}",
    ],
)
def test_a_complex_function_is_refused(sample, template):
    package = sample({f"of_{count}.py": template.format(" or ".join("x" * count)) for count in (15, 16)})
    assert complex_functions(package) == ["of_16.py: f has 16"]


@pytest.mark.parametrize(("folder", "present"), [(".", 4), ("_redis/client", 1)])
def test_a_crowded_folder_is_refused(sample, folder, present):
    full = {f"{folder}/of_{number}.py": "" for number in range(MAX_FILES - present)}
    assert crowded_folders(sample(full)) == []
    crowded = sample(full | {f"{folder}/more.py": ""})
    assert crowded_folders(crowded) == [f"{Path('sample', folder).as_posix()} has 21"]


def test_a_file_that_the_graph_lacks_is_refused(sample):
    package = sample({"_core/no-module/a.py": "import redis"})
    assert files_missing_from_the_graph(package) == ["sample._core.no-module.a"]


def test_a_stale_map_of_the_core_is_refused(sample):
    package = sample({"_core/__init__.py": "'Start at gone.py'", "_core/new.py": ""})
    assert mistakes_in_the_map_of_the_core(package) == ["gone.py", "new.py"]


def test_a_rule_about_a_missing_folder_fails(sample):
    with pytest.raises(AssertionError, match="_renamed"):
        sample({}).modules("_renamed")
