"""Keyed signatures, which show that the current user wrote an archive's files."""

import hmac
import json
import logging
import secrets
from collections.abc import Mapping
from pathlib import Path

import typer
from filelock import FileLock

from lispr_wrappers.storage.archive import write_file

KEY_BYTES = 32

logger = logging.getLogger(__name__)


def get_key_path() -> Path:
    """The signing key's file in the user's configuration directory."""
    return Path(typer.get_app_dir("lispr-wrappers")) / "checkpoint.key"


def _write_new_key(path: Path) -> None:
    path.touch(mode=0o600)
    path.write_text(secrets.token_hex(KEY_BYTES))


def _compute_signature(digests: Mapping[str, str]) -> str:
    key = get_key_path().read_bytes().strip()
    return hmac.new(key, json.dumps(digests, sort_keys=True).encode(), "sha256").hexdigest()


def sign_digests(digests: Mapping[str, str]) -> str | None:
    """The signature of the file hashes, or `None` if the key cannot be stored. The first call creates the key."""
    path = get_key_path()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # Concurrent first runs must agree on one key.
                if not path.exists():
                    write_file(path, _write_new_key)
        return _compute_signature(digests)
    except OSError as error:
        logger.warning("The checkpoint is unsigned, because the key %s is unavailable: %s", path, error)
        return None


def is_signed_by_user(digests: Mapping[str, str], signature: object) -> bool:
    """Whether `signature` is the one that `sign_digests` computes with this user's key."""
    return get_key_path().is_file() and _compute_signature(digests) == signature
