"""Agents on the Hugging Face Hub. `huggingface_hub` reads its token and `HF_ENDPOINT` from the environment."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lispr_wrappers.policies.agent import KIND, AgentInfo, read_agent
from lispr_wrappers.publishing.card import build_model_card
from lispr_wrappers.publishing.redaction import redact_manifest
from lispr_wrappers.storage.archive import (
    MANIFEST,
    copy_archive,
    get_stored_names,
    read_archive,
    read_manifest,
    report_malformed_manifest,
)

CARD = "README.md"

logger = logging.getLogger(__name__)


@contextmanager
def _open_hub(repo_id: str) -> Iterator[Any]:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(
            f"{repo_id} is on the Hub, which needs the extra: pip install 'lispr-wrappers[hub]'"
        ) from error
    try:
        yield huggingface_hub
    except Exception as error:
        if isinstance(error, OSError | ValueError):
            raise
        raise OSError(f"Cannot reach {repo_id} on the Hub: {error}") from error  # The HTTP library's exceptions.


def _check_visibility(repo_id: str, is_private: bool | None, public: bool) -> None:
    if is_private is False and not public:
        raise ValueError(f"{repo_id} is public. Pass --public to publish the agent, or choose a private repository.")
    if is_private and public:
        raise ValueError(
            f"{repo_id} is private, and making it public would also publish its earlier commits. Push without "
            "--public, change its visibility on the Hub, or choose a new repository."
        )


def _read_remote_manifest(api: Any, repo_id: str, revision: str, remote_files: list[str]) -> dict[str, Any] | None:
    """The manifest in the repository, or `None` if the repository is empty."""
    if MANIFEST in remote_files:
        return read_manifest(Path(api.hf_hub_download(repo_id, MANIFEST, revision=revision)).parent, KIND)
    if set(remote_files) - {".gitattributes"}:
        raise FileExistsError(f"{repo_id} holds something other than an agent. Choose another repository.")
    return None


def _is_card_edited(api: Any, repo_id: str, revision: str, remote_manifest: Mapping[str, Any]) -> bool:
    card = Path(api.hf_hub_download(repo_id, CARD, revision=revision)).read_bytes()
    return hashlib.sha256(card).hexdigest() != remote_manifest.get("card_hash")


def push(agent: str | Path, repo_id: str, public: bool = False, overwrite: bool = False, redact: bool = True) -> str:
    """Uploads a saved agent with a model card in one commit, and returns that commit's id.

    The checkpoint, the logs and the source are not uploaded.

    Args:
        agent: The agent's directory.
        repo_id: Such as `user/repo`.
        public: The visibility of a new repository. An existing repository with the other visibility is refused.
        overwrite: Whether to replace the agent of another run, and a model card that was edited.
        redact: Whether to remove local paths, and the values in `env_kwargs` that could be credentials.
    """
    manifest = read_manifest(agent, KIND)  # In its stored format, which the weights match.
    with report_malformed_manifest(agent):
        upgraded_manifest, _ = read_agent(agent)
        if redact:
            manifest, upgraded_manifest = redact_manifest(manifest), redact_manifest(upgraded_manifest)
        info, has_learner = AgentInfo.model_validate(upgraded_manifest["info"]), bool(manifest["learner"])
    files: dict[str, Any] = {name: Path(agent) / name for name in get_stored_names(manifest).values()}
    with _open_hub(repo_id) as hub:
        api = hub.HfApi()
        repo_id = api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
        repository = api.model_info(repo_id)  # `create_repo` does not change an existing repository's visibility.
        _check_visibility(repo_id, repository.private, public)
        remote_files = api.list_repo_files(repo_id)
        # Downloads name the commit: for a branch, a failed request silently returns an older cached file.
        remote_manifest = _read_remote_manifest(api, repo_id, repository.sha, remote_files)
        files[CARD] = build_model_card(info, repo_id, has_learner).encode()
        manifest["card_hash"] = hashlib.sha256(files[CARD]).hexdigest()
        files[MANIFEST] = (json.dumps(manifest, indent=2) + "\n").encode()
        if remote_manifest and not overwrite:
            if remote_manifest["owner"] != manifest["owner"]:
                raise FileExistsError(
                    f"{repo_id} holds the agent of another run. Choose another repository, or pass --overwrite to "
                    "replace that agent and its model card."
                )
            if CARD in remote_files and _is_card_edited(api, repo_id, repository.sha, remote_manifest):
                logger.warning("The edited %s in %s is kept. Pass --overwrite to regenerate it.", CARD, repo_id)
                del files[CARD]
        previous_files = get_stored_names(remote_manifest).values() if remote_manifest else ()
        operations = [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        operations += map(hub.CommitOperationDelete, set(previous_files).intersection(remote_files) - set(files))
        # With `parent_commit`, the Hub rejects this commit if the repository has changed since the checks.
        commit = api.create_commit(
            repo_id, operations, commit_message="Upload a LISPR agent", parent_commit=repository.sha
        )
        if ".gitignore" in remote_files:  # `create_commit` silently omits the files that it matches.
            omitted_files = [name for name in files if not api.file_exists(repo_id, name, revision=commit.oid)]
            if omitted_files:
                raise ValueError(
                    f"Commit {commit.oid} lacks {omitted_files}, which the .gitignore in {repo_id} excludes. "
                    "Remove those patterns and push again."
                )
        return commit.oid


def pull(name: str, out: str | Path | None = None) -> tuple[Path, str]:
    """Downloads `user/repo` or `user/repo@revision`, and returns the agent's directory and its commit id.

    Only the files that the manifest lists are downloaded, from that one commit, and verified against its hashes.
    Without `out` they stay in the Hub's cache.
    """
    repo_id, _, revision = name.partition("@")
    if out is not None and (Path(out) / MANIFEST).exists():
        raise FileExistsError(f"{out} already holds an agent. Choose another directory.")
    with _open_hub(repo_id) as hub:
        api = hub.HfApi()
        is_commit_id = re.fullmatch("[0-9a-f]{40}", revision)  # The cache then serves it without a connection.
        commit = revision if is_commit_id else api.model_info(repo_id, revision=revision or None).sha
        directory = Path(api.hf_hub_download(repo_id, MANIFEST, revision=commit)).parent
        for file in get_stored_names(read_manifest(directory, KIND)).values():
            api.hf_hub_download(repo_id, file, revision=commit)
    read_archive(directory, KIND)
    if out is not None:
        copy_archive(directory, out, KIND)
    return Path(out or directory), commit
