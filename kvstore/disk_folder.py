"""Claims the disk tier's folder. Its format is described in docs/store.md."""

import fcntl
import os
import re
from pathlib import Path

from ..proto.errors import UserError

FORMAT = 1
# The version is in every name, so that no one file has to survive for the folder to be known as ours.
PREFIX = f"kvlane-v{FORMAT}."
OUR_NAME = re.compile(r"kvlane-v([1-9]\d*)\..+")


def claim_folder(folder: Path) -> int:
    """Returns a descriptor that locks the folder until it is closed. A refusal changes nothing."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UserError(
            f"Cannot use {folder} for --disk: {error.strerror}. Give a folder that you can write."
        ) from None
    try:
        _check(folder, descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _check(folder: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"{folder} is in use by another store. Stop that one, or give another --disk.") from None
    elsewhere = f"Give --disk a folder of its own, such as {folder / 'kvlane'}."
    for path in sorted(folder.iterdir()):
        if ours := OUR_NAME.fullmatch(path.name):
            if int(ours[1]) > FORMAT:
                raise UserError(
                    f"{folder} was written by a newer kvlane (format {ours[1]}; this one reads {FORMAT}). "
                    "Upgrade kvlane, or give another --disk."
                )
            if path.lstat().st_uid != os.geteuid():  # its owner could choose the model's answers
                raise UserError(f"{path} belongs to another user. Run as that user, or give another --disk.")
        elif path.name != "lost+found":
            raise UserError(f"{folder} holds files that are not kvlane's, such as {path.name!r}. {elsewhere}")
    if (status := os.fstat(descriptor)).st_uid != os.geteuid():
        raise UserError(f"{folder} belongs to another user, and cached prompts must stay private. {elsewhere}")
    if status.st_mode & 0o077:
        os.fchmod(descriptor, 0o700)
