"""Keeps a private copy of MIOpen's user database, so that tuning never writes to the user's own."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from uncliff.system.cache import cache_folder

PATH_VARIABLE = "MIOPEN_USER_DB_PATH"
NO_SEARCH = {"MIOPEN_FIND_MODE": "FAST", "MIOPEN_FIND_ENFORCE": "NONE"}  # The second can overrule the first.
NETWORKED = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "cifs", "ceph", "wekafs", "panfs")
_FILE_NAME = re.compile(r"\w[\w.+-]{0,200}\.(udb|ufdb)(\.txt)?")
_COPY_NAME = re.compile(r"uncliff-miopen-[0-9a-f]{16}")


def records_in(folder: Path) -> dict[str, bytes]:
    """Reads the performance and find databases, by file name."""
    paths = (path for path in sorted(folder.glob("*")) if _FILE_NAME.fullmatch(path.name))
    return {path.name: content for path in paths if (content := path.read_bytes())}


def install(records: dict[str, bytes]) -> Path:
    """Gives a folder with the user's records, and these in place of any for the same problems."""
    name = f"uncliff-miopen-{hashlib.sha256(msgspec.json.encode(records)).hexdigest()[:16]}"
    own, parent = _folders()
    if own.name == name:  # Inherited from a parent process.
        return own
    folder = parent.absolute() / name
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".uncliff-") as scratch:
        staged = Path(scratch, name)
        staged.mkdir()
        existing = records_in(own)
        for file, content in (existing | records).items():
            is_text = file.endswith(".txt")  # Older releases keep the performance database in SQLite.
            (staged / file).write_bytes(_merged(existing.get(file, b""), content) if is_text else content)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another rank was first.
                raise
    return folder


def _folders() -> tuple[Path, Path]:
    """Gives the folder that MIOpen would use, and the one for copies of it. Neither is networked by default."""
    if named := os.environ.get(PATH_VARIABLE):
        return Path(named).expanduser(), Path(named).expanduser()
    own = Path.home() / (".miopen/db" if sys.platform == "win32" else ".config/miopen")
    temporary = Path(tempfile.gettempdir())
    private = temporary / f"uncliff-of-{zlib.crc32(os.fsencode(Path.home())):08x}"
    return temporary if _is_networked(own) else own, private if _is_networked(
        cache_folder()
    ) else cache_folder()


def _is_networked(path: Path) -> bool:
    import psutil  # Slow to import, and few plans need it.

    place = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if place.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(mounts[::-1], key=lambda each: len(each.mountpoint)).fstype in NETWORKED


@contextlib.contextmanager
def empty_caches(parent: Path | None = None, *, wanted: bool) -> Iterator[dict[str, str]]:
    """Gives the variables under which MIOpen remembers no earlier search, and no kernel that it compiled."""
    if not wanted:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="uncliff-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield {PATH_VARIABLE: folder, "MIOPEN_CUSTOM_CACHE_DIR": folder}


def installed_copies() -> list[Path]:
    parents = (cache_folder(), _folders()[1])
    found = {path for parent in parents for path in parent.resolve().glob("uncliff-miopen-*")}
    return sorted(
        path for path in found if _COPY_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    )


def _merged(older: bytes, newer: bytes) -> bytes:
    """Merges lines of `problem=solvers`. The newer wins."""
    lines = {line.partition(b"=")[0]: line for line in (*older.splitlines(), *newer.splitlines()) if line}
    return b"".join(line + b"\n" for line in lines.values())
