"""A directory that is saved atomically: content-addressed files, and a manifest that lists them.

New files are written next to the old ones, and one rename of the manifest commits them. A kill at any moment leaves a
manifest whose files all exist.
"""

import hashlib
import json
import os
import re
import reprlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

MANIFEST, WEIGHTS = "manifest.json", "weights.safetensors"
FORMAT_VERSION = 2
DIGEST_LENGTH = 16
ARCHIVE_FILE_PATTERN = re.compile(rf"(partial|[0-9a-f]{{{DIGEST_LENGTH}}})-(?P<role>\w+\.\w+)")
MAX_MANIFEST_BYTES = 2**25
MAX_MANIFEST_DEPTH = 64

Writer = Callable[[Path], object]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _format_stored_name(role: str, digest: str) -> str:
    return f"{digest[:DIGEST_LENGTH]}-{role}"


def _write_and_sync(path: Path, write: Writer) -> None:
    write(path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_file(path: Path, write: Writer) -> None:
    """Replaces one file atomically."""
    temporary_path = path.with_name(f"partial-{path.name}")
    try:
        _write_and_sync(temporary_path, write)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """`write_file`, for text."""
    write_file(path, lambda target: target.write_text(text, encoding="utf-8"))


def _check_depth(data: Any) -> None:
    level = [data]
    for _ in range(MAX_MANIFEST_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in containers for child in children if isinstance(child, dict | list)]
    if level:
        raise RecursionError


def read_manifest(directory: str | Path, kind: str) -> dict[str, Any]:
    """The manifest, with valid `kind`, `format_version`, `owner` and `files`. The listed files are not read.

    An archive that was saved without an owner gets one that is derived from its file hashes.
    """
    path = Path(directory) / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"Expected a saved {kind} in {directory}, but there is no {MANIFEST} there.")
    if (size := path.stat().st_size) > MAX_MANIFEST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; expected at most {MAX_MANIFEST_BYTES:,}.")
    try:
        manifest = json.loads(path.read_bytes())
        _check_depth([manifest])
    except RecursionError:
        raise ValueError(f"{path} is nested deeper than {MAX_MANIFEST_DEPTH} levels.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    actual_kind = manifest.get("kind") if isinstance(manifest, dict) else None
    if actual_kind != kind:
        raise ValueError(
            f"Expected {path} to describe a saved {kind}, but its kind is {reprlib.repr(actual_kind)}. "
            "Use another directory."
        )
    if manifest.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format_version {reprlib.repr(manifest.get('format_version'))}, and this release reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade lispr-wrappers."
        )
    digests = manifest.get("files")
    if not (digests and isinstance(digests, dict) and all(isinstance(digest, str) for digest in digests.values())):
        raise ValueError(f"Expected 'files' in {path} to map file names to hashes, got {reprlib.repr(digests)}.")
    for name in get_stored_names(manifest).values():
        if not ARCHIVE_FILE_PATTERN.fullmatch(name):
            raise ValueError(f"{path} lists {reprlib.repr(name)}, which is no file of a saved {kind}.")
    if not isinstance(manifest.get("owner"), str):
        manifest["owner"] = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]
    return manifest


@contextmanager
def report_malformed_manifest(directory: str | Path) -> Iterator[None]:
    """Converts the errors that a missing or mistyped manifest entry causes in its reader to `ValueError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, AssertionError, ArithmeticError, RuntimeError) as error:
        raise ValueError(
            f"The manifest in {directory} is incomplete or does not fit its weights: "
            f"{type(error).__name__}: {str(error)[:300]}"
        ) from error


def get_stored_names(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The file name of each role in a manifest from `read_manifest`."""
    return {role: _format_stored_name(role, digest) for role, digest in manifest["files"].items()}


def check_replaceable(path: str | Path, kind: str, owner: str | None = None, overwrite: bool = False) -> None:
    """Raises the error that `write_archive` would raise for an existing archive in `path`."""
    if (Path(path) / MANIFEST).exists():
        existing_owner = read_manifest(path, kind)["owner"]  # Another kind is never replaced.
        if owner not in (None, existing_owner) and not overwrite:
            raise FileExistsError(
                f"{path} already holds the {kind} of another run. Choose another directory, or pass overwrite=True."
            )


def assign_owner(path: str | Path, kind: str, owner: str) -> None:
    """Sets the owner of the archive in `path`, if there is one of format 1, which stored no owner."""
    if (Path(path) / MANIFEST).exists() and (manifest := read_manifest(path, kind))["format_version"] == 1:
        write_text(Path(path) / MANIFEST, json.dumps(manifest | {"owner": owner}, indent=2) + "\n")


def write_archive(
    path: str | Path,
    kind: str,
    manifest: Mapping[str, Any],
    files: Mapping[str, Writer],
    owner: str | None = None,
    overwrite: bool = False,
    sign: Callable[[Mapping[str, str]], str | None] | None = None,
) -> None:
    """Saves atomically, and leaves unrelated files unchanged. A failed save releases the disk space that it used.

    Args:
        path: The directory.
        kind: What it holds, such as "agent". An archive of another kind is never replaced.
        manifest: JSON data.
        files: For each role, such as "weights.safetensors", a function that writes it to a path.
        owner: The id of the run that saves. An archive with another owner raises `FileExistsError`. With `None`, the
            owner is not checked.
        overwrite: Whether to replace an archive with another owner.
        sign: Computes the manifest's `signature` from the hash of each role.
    """
    directory = Path(path)
    check_replaceable(directory, kind, owner, overwrite)
    directory.mkdir(parents=True, exist_ok=True)
    roles = {*files, *_read_committed_names(directory, kind)}
    try:
        digests = {}
        for role, write in files.items():
            temporary_path = directory / f"partial-{role}"
            _write_and_sync(temporary_path, write)
            digests[role] = _hash_file(temporary_path)
            temporary_path.replace(directory / _format_stored_name(role, digests[role]))
        provenance = ({"owner": owner} if owner else {}) | ({"signature": sign(digests)} if sign else {})
        data = {"kind": kind, "format_version": FORMAT_VERSION, **manifest, **provenance, "files": digests}
        if len(text := json.dumps(data, indent=2) + "\n") > MAX_MANIFEST_BYTES:
            raise ValueError(f"The {kind}'s manifest has {len(text):,} bytes; expected at most {MAX_MANIFEST_BYTES:,}.")
        write_text(directory / MANIFEST, text)
    finally:
        _delete_unlisted_files(directory, kind, roles)


def _read_committed_names(directory: Path, kind: str) -> dict[str, str]:
    return get_stored_names(read_manifest(directory, kind)) if (directory / MANIFEST).exists() else {}


def _delete_unlisted_files(directory: Path, kind: str, roles: Iterable[str]) -> None:
    listed_names = _read_committed_names(directory, kind).values()
    for file in directory.iterdir():
        match = ARCHIVE_FILE_PATTERN.fullmatch(file.name)
        if match and match["role"] in roles and file.name not in listed_names:
            file.unlink()


def read_archive(path: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, Path]]:
    """The manifest from `read_manifest`, and the path of each role's file, verified against its hash."""
    manifest = read_manifest(path, kind)
    paths = {role: Path(path) / name for role, name in get_stored_names(manifest).items()}
    for role, digest in manifest["files"].items():
        if not paths[role].is_file() or _hash_file(paths[role]) != digest:
            raise ValueError(f"{paths[role]} is missing, truncated or altered: it does not match the manifest's hash.")
    return manifest, paths


def copy_archive(path: str | Path, out: str | Path, kind: str) -> None:
    """Copies the manifest and the files that it lists, and nothing else."""
    manifest, paths = read_archive(path, kind)
    writers = {role: partial(shutil.copyfile, file) for role, file in paths.items()}
    write_archive(out, kind, manifest, writers, manifest["owner"])
