"""Static analysis of the code and the data files that a module or a definition depends on."""

# ruff: noqa: PTH111, PTH112, PTH113

import ast
import importlib.util
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from os.path import expanduser, isdir, isfile  # Unlike the methods of Path, these raise for no string.
from pathlib import Path
from typing import NamedTuple

import lispr_wrappers
from lispr_wrappers.storage.archive import MANIFEST

PACKAGE = lispr_wrappers.__name__
VERSIONED_PACKAGES = ("stable_baselines3", "sb3_contrib", "gymnasium")  # Identified by version, and not analysed.
ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):([\w.]+)")  # module:attribute
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Reference(NamedTuple):
    """A top-level name of a module, or the whole module if `name` is `None`."""

    module: str
    name: str | None = None


class Statement(NamedTuple):
    """A top-level statement.

    Attributes:
        code: Its source without comments and docstrings.
        defined_names: The module's names that it binds.
        used_names: The identifiers that it reads.
        imports: What it imports, with the name bound to each.
        paths: Its string literals, which may name files.
    """

    code: str
    is_import: bool
    defined_names: set[str]
    used_names: set[str]
    imports: list[tuple[str, Reference]]
    paths: set[str]


def find_module_file(module: str) -> Path | None:
    """Return the file of `module` without importing it or its parents."""
    top_level, *parts = module.split(".")
    if (loaded := sys.modules.get(top_level)) is not None:
        origin, directories = vars(loaded).get("__file__"), vars(loaded).get("__path__", [])
    elif top_level and (spec := importlib.util.find_spec(top_level)):
        origin, directories = spec.origin, spec.submodule_search_locations or []
    else:
        return None
    bases = [Path(directory, *parts) for directory in directories]
    candidates = [file for base in bases for file in (base / "__init__.py", base.with_suffix(".py"))]
    return next((Path(file).absolute() for file in (candidates if parts else [origin]) if file and isfile(file)), None)


def is_installed(path: Path) -> bool:
    """Whether `path` belongs to the standard library or to an installed distribution."""
    return path.is_relative_to(STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def list_data_files(directory: Path, text: str) -> list[Path]:
    """Return the files that `text` names from `directory`: a file, an SB3 model with any statistics, or an agent."""
    if match := re.fullmatch(r"(.+\.zip)\+(.+)", text.strip(), re.IGNORECASE):
        return [file for part in match.groups() for file in list_data_files(directory, part)]
    path = directory / expanduser(text.strip().replace("\0", ""))
    if isdir(path):
        return sorted(filter(isfile, path.iterdir())) if isfile(path / MANIFEST) else []
    return [Path(file) for file in (path, f"{path}.zip") if isfile(file)][:1]


def _get_string(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _find_paths(node: ast.AST) -> Iterator[str]:
    """Yield string literals, and those joined by `/` or `os.path.join`. A file opened for writing is no input."""
    if (text := _get_string(node)) is not None:
        yield text
    operands: list[ast.expr] = []
    if isinstance(node, ast.Call):
        operands = node.args
        modes = [_get_string(mode) or "" for mode in (*operands[1:2], *(keyword.value for keyword in node.keywords))]
        if ast.unparse(node.func) == "open" and any(re.fullmatch(r"[wax][bt+]*", mode) for mode in modes):
            return
    left = node
    while isinstance(left, ast.BinOp) and isinstance(left.op, ast.Div):
        operands, left = [left.right, *operands], left.left
    if left is not node and isinstance(left, ast.Call) and ast.unparse(left.func).endswith("Path"):
        operands = [*left.args, *operands]
    yield "/".join(filter(None, map(_get_string, operands)))
    for child in ast.iter_child_nodes(node):
        yield from _find_paths(child)


def _find_imports(node: ast.AST, package: str) -> Iterator[tuple[str, Reference]]:
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name.partition(".")[0], Reference(alias.name)) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parents = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
        module = ".".join(filter(None, [*parents, node.module]))
        yield from ((alias.asname or alias.name, Reference(module, alias.name)) for alias in node.names)
    elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith("import_module"):
        yield "", Reference(_get_string(node.args[0]) or "")
    elif entry_point := ENTRY_POINT.fullmatch(_get_string(node) or ""):
        yield "", Reference(*entry_point.groups())


@lru_cache(maxsize=1024)
def _parse_module(content: bytes, path: Path, package: str) -> list[Statement]:
    try:
        tree = ast.parse(content, path)
    except SyntaxError as error:
        raise ValueError(f"Cannot parse {path}: {error}") from error
    for parent in ast.walk(tree):
        if isinstance(parent, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            parent.body = [node for node in parent.body if not (isinstance(node, ast.Expr) and _get_string(node.value))]
    statements = []
    for statement in tree.body:
        nodes = list(ast.walk(statement))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        stored_names = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        statements.append(
            Statement(
                code=ast.unparse(statement),
                is_import=isinstance(statement, ast.Import | ast.ImportFrom),
                defined_names={statement.name} if hasattr(statement, "name") else stored_names,
                used_names={node.id for node in names},
                imports=[found for node in nodes for found in _find_imports(node, package)],
                paths=set(_find_paths(statement)) - {""},
            )
        )
    return statements


class Dependencies:
    """The transitive dependencies of `roots`: whole modules for a user's code, single definitions for this package.

    Args:
        roots: The starting points. Their packages are analysed even if they are installed.
        is_excluded: Whether to ignore a reference that the named module makes.

    Attributes:
        user_modules: The file of each module outside this package.
        data_files: The existing files that the code names in string literals.
    """

    def __init__(self, roots: Sequence[Reference], is_excluded: Callable[[str, Reference], bool]) -> None:
        self.user_modules: dict[str, Path] = {}
        self.data_files: set[Path] = set()
        self._root_packages = {root.module.partition(".")[0] for root in roots} - set(VERSIONED_PACKAGES)
        self._code: dict[str, dict[int, str]] = defaultdict(dict)
        self._external_imports: set[str] = set()
        self._statements: dict[str, list[Statement]] = {}
        visited, pending = set(), list(roots)
        while pending:
            if (reference := pending.pop()) not in visited:
                visited.add(reference)
                pending += [found for found in self._visit(reference) if not is_excluded(reference.module, found)]

    def list_code(self) -> list[str]:
        """Return the normalised code, in an order that does not depend on the file system."""
        modules = ["\n".join(code[index] for index in sorted(code)) for _, code in sorted(self._code.items())]
        return modules + sorted(self._external_imports)

    def _visit(self, reference: Reference) -> Iterator[Reference]:
        module, name = reference
        top_level = module.partition(".")[0]
        if module == PACKAGE:  # Its attributes load lazily, and importing it has no effect on a run.
            if name and name in dir(lispr_wrappers):
                yield Reference(getattr(lispr_wrappers, name).__module__, name)
            return
        is_own, path = top_level == PACKAGE, find_module_file(module)
        if top_level in VERSIONED_PACKAGES or (path and is_installed(path) and top_level not in self._root_packages):
            self._external_imports.add(f"{module}:{name}")
            return
        if name and name.isidentifier() and find_module_file(f"{module}.{name}"):
            yield Reference(f"{module}.{name}")
        if not is_own and "." in module:
            yield Reference(module.rpartition(".")[0])
        if path is None:
            self._external_imports.add(f"{module}:{name}")
            return
        if not is_own:
            self.user_modules[module] = path
        if path.suffix != ".py":
            self.data_files.add(path)
            return
        if module not in self._statements:
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            self._statements[module] = _parse_module(path.read_bytes(), path, package)
        is_whole = name is None or not is_own
        directories = [get_zoo_directory()] if is_own else [Path.cwd(), path.parent]
        for index, statement in enumerate(self._statements[module]):
            if statement.is_import and is_own:
                yield from (target for alias, target in statement.imports if is_whole or alias == name)
            elif index not in self._code[module] and (
                is_whole or name in statement.defined_names or not statement.defined_names
            ):
                self._code[module][index] = statement.code
                yield from (target for _, target in statement.imports)
                yield from (Reference(module, used) for used in statement.used_names if is_own)
                for directory, text in product(directories, statement.paths):
                    self.data_files.update(list_data_files(directory, text))


@lru_cache(maxsize=1)
def get_zoo_directory() -> Path:
    """Return the directory of the package's data files."""
    return Path(importlib.import_module(f"{PACKAGE}.zoo").__path__[0])
