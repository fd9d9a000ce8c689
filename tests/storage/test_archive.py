import errno
import json
import os
from pathlib import Path

import pytest

from lispr_wrappers.storage import archive
from lispr_wrappers.storage.archive import read_archive, write_archive


def save_text(directory, text, kind="agent", **arguments):
    writers = {role: lambda path: path.write_text(text) for role in ("a.txt", "b.txt")}
    write_archive(directory, kind, {"text": text}, writers, **arguments)


def load_texts(directory):
    manifest, paths = read_archive(directory, "agent")
    return {manifest["text"], *(path.read_text() for path in paths.values())}


@pytest.mark.parametrize("call_count", range(9))
def test_kill_at_any_point_of_a_save_leaves_one_complete_version(call_count, tmp_path, monkeypatch):
    save_text(tmp_path, "old")
    remaining_calls = iter(range(call_count))

    def make_interruptible(function):
        def call(*arguments, **keywords):
            if next(remaining_calls, None) is None:
                raise KeyboardInterrupt
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink")):
            patch.setattr(owner, name, make_interruptible(getattr(owner, name)))
        with pytest.raises(KeyboardInterrupt):
            save_text(tmp_path, "new")
    assert load_texts(tmp_path) == {"old" if call_count < 6 else "new"}
    save_text(tmp_path, "next")
    assert len(list(tmp_path.iterdir())) == 3


def test_failed_save_releases_its_disk_space(tmp_path):
    def fill_disk(path):
        path.write_text("truncated")
        raise OSError(errno.ENOSPC, "No space left on device")

    save_text(tmp_path, "old")
    expected_files = set(tmp_path.iterdir())
    with pytest.raises(OSError, match="No space"):
        write_archive(tmp_path, "agent", {}, {"a.txt": lambda path: path.write_text("new"), "b.txt": fill_disk})
    assert (set(tmp_path.iterdir()), load_texts(tmp_path)) == (expected_files, {"old"})


def test_unrelated_files_and_other_kinds_are_preserved(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    save_text(tmp_path, "old")
    save_text(tmp_path, "new")
    assert (tmp_path / "notes.txt").read_text() == "notes"
    with pytest.raises(ValueError, match="another directory"):
        save_text(tmp_path, "other", kind="checkpoint", overwrite=True)
    assert load_texts(tmp_path) == {"new"}


@pytest.mark.parametrize("first_owner", ["run-1", None])
def test_only_the_owner_replaces_an_archive_without_overwrite(first_owner, tmp_path):
    save_text(tmp_path, "first", owner=first_owner)
    with pytest.raises(FileExistsError, match="another run"):
        save_text(tmp_path, "other", owner="run-2")
    assert load_texts(tmp_path) == {"first"}
    save_text(tmp_path, "second", owner=read_archive(tmp_path, "agent")[0]["owner"])
    assert load_texts(tmp_path) == {"second"}
    save_text(tmp_path, "other", owner="run-2", overwrite=True)
    assert load_texts(tmp_path) == {"other"}


def test_altered_file_is_refused(tmp_path):
    save_text(tmp_path, "old")
    next(tmp_path.glob("*-a.txt")).write_text("ol")
    with pytest.raises(ValueError, match="truncated or altered"):
        load_texts(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", "3", "Upgrade"),
        ("format_version", json.dumps([0] * 999), "format_version"),
        ("files", '{"/../../secret.txt": "0000000000000000"}', "no file of a saved agent"),
        ("files", '["a.txt"]', "map file names to hashes"),
        ("files", '{"a.txt": 1}', "map file names to hashes"),
        ("text", "[" * 100 + "]" * 100, "nested deeper"),
        ("text", "[" * 5000 + "]" * 5000, "nested deeper"),
        ("text", json.dumps("x" * 30_000), "expected at most"),
        ("text", "{", "not valid JSON"),
    ],
    ids=lambda value: value[:16],
)
def test_malformed_manifest_gets_a_short_error(key, value, message, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MANIFEST_BYTES", 20_000)
    save_text(tmp_path, "old")
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: "VALUE"}).replace('"VALUE"', value))
    with pytest.raises(ValueError, match=message) as raised:
        load_texts(tmp_path)
    assert len(str(raised.value)) < 500
