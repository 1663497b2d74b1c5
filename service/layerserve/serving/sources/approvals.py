"""Quality gate approvals for the files of watched models.

The files can be replaced at any time, whether or not a server is running. The record therefore identifies approved
files by their SHA-256, and the store has a backup of the default version and of each labeled version.
"""

import contextlib
import hashlib
from dataclasses import dataclass

from layerserve.errors import ConflictError, FilesChangedError
from layerserve.serving.sources.discovery import PathVersion
from layerserve.serving.storage.records import GateApproval, ModelRecord
from layerserve.serving.storage.staging import StagingDirectory


def match_approval(record: ModelRecord, number: int, version: PathVersion) -> PathVersion | None:
    """Return `version` with its approval's `staged` flag, or None if its content is not approved. Blocks."""
    with contextlib.suppress(FilesChangedError):
        approval = record.admitted.get(number)
        if approval and approval.sha256 == _compute_sha256(version):
            return version.replace_staged(approval.version.staged)
    return None


def restore_versions(record: ModelRecord, scanned_versions: dict[int, PathVersion]) -> dict[int, PathVersion]:
    """Return the versions to serve according to a stored `record` that has a gate. Blocks.

    A scanned version that is omitted, or replaced by its backup, must still be evaluated against the gate.
    """
    if not record.admitted:  # in a record without approvals, only `next_version` identifies the known versions
        return {number: version for number, version in scanned_versions.items() if number < record.next_version}
    backups = {
        number: PathVersion(None, backup_record)
        for number, approval in record.admitted.items()
        if (backup_record := approval.get_backup_version())
    }
    versions = {}
    for number, version in scanned_versions.items():
        if approved_version := match_approval(record, number, version):
            versions[number] = approved_version
        elif number in backups:
            versions[number] = backups[number]
        elif number < record.next_version:  # it receives no traffic, so the gate runs when it is promoted
            versions[number] = version.replace_staged(True)
    has_default = any(not (version.record.staged or record.is_excluded(number)) for number, version in versions.items())
    if record.default in backups and not has_default:
        versions[record.default] = backups[record.default]
    return versions


@dataclass(frozen=True)
class ApprovalCandidate:
    """A version that needs a new approval before a changed record can be committed."""

    number: int
    version: PathVersion
    needs_backup: bool

    def create_approval(self, record: ModelRecord, staging: StagingDirectory) -> GateApproval:
        """Return the approval, and copy the files to `staging` if the store lacks a required backup.

        Blocks, and can raise FilesChangedError.
        """
        sha256 = _compute_sha256(self.version)
        existing = record.admitted.get(self.number)
        backup_bundle = existing.spare if existing and existing.sha256 == sha256 else None
        if self.needs_backup and not backup_bundle:
            with self.version.open_files() as files:
                staging.add_files(files)
            backup_bundle = staging.id
        return GateApproval(version=record.versions[self.number], sha256=sha256, spare=backup_bundle)


def list_candidates(record: ModelRecord, watched_versions: dict[int, PathVersion]) -> list[ApprovalCandidate]:
    """Return the routed or unstaged versions on disk whose approval in `record` is missing or incomplete."""
    if not record.gate:
        return []
    routed_numbers = record.get_routed_versions()
    candidates = []
    for number, version in record.versions.items():
        is_routed = number in routed_numbers
        approval = record.admitted.get(number)
        is_approved = (
            approval is not None and approval.version == version and (approval.spare is not None or not is_routed)
        )
        is_on_disk = number in watched_versions and watched_versions[number].record.bundle == version.bundle
        if (is_routed or not version.staged) and is_on_disk and not is_approved:
            candidates.append(ApprovalCandidate(number, watched_versions[number], needs_backup=is_routed))
    return candidates


def update_approvals(
    record: ModelRecord, new_approvals: dict[int, GateApproval], watched_versions: dict[int, PathVersion]
) -> None:
    """Add `new_approvals` to a changed `record`, and remove the approvals and backups that it no longer needs.

    Raises ConflictError if a routed version has no backup.
    """
    if not record.gate:
        record.admitted = {}
        return
    routed_numbers = record.get_routed_versions()
    newest_number = max(record.versions, default=-1)
    approvals = {}
    for number, approval in (record.admitted | new_approvals).items():
        if version := record.versions.get(number):
            if approval.has_bundle(version.bundle) and not version.staged:
                approval.version.staged = False
            watched = watched_versions.get(number)
            is_on_disk = watched is not None and watched.path is not None and not watched.error
            if is_on_disk and number not in routed_numbers:
                approval.spare = None
        # A number above the newest is retained because another worker may be one scan ahead of this one.
        if version or number in routed_numbers or number > newest_number:
            approvals[number] = approval
    for number in routed_numbers & record.versions.keys():
        if number not in approvals or not approvals[number].spare:
            raise ConflictError(
                f"the files of version {number} have changed since they were loaded; "
                "retry when GET /versions shows no error for that version"
            )
    record.admitted = approvals
    # A label with no approval would route to whichever files appear under its version number next.
    record.labels = {label: number for label, number in record.labels.items() if number in approvals}


def _compute_sha256(version: PathVersion) -> str:
    digest = hashlib.sha256()
    with version.open_files() as files:
        for name, path in sorted(files.items()):
            with path.open("rb") as stream:
                digest.update(ascii((name, hashlib.file_digest(stream, "sha256").hexdigest())).encode())
    return digest.hexdigest()
