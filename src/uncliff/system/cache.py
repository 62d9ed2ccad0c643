"""Keeps measurements between runs. A cache that is missing, damaged or read-only only costs time."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from uncliff.errors import UncliffError, raise_if_interruption, tolerate
from uncliff.formats.files import write_atomically

_Value = TypeVar("_Value")
_OUR_NAME = re.compile(
    r"(limits|races|plan|proof)-[0-9a-f]{16}\.json|races-[0-9a-f]{16}\.lock|tunableop-[0-9a-f]{16}\.csv"
    r"|router-[0-9a-f]{16}\.(so|log|lock|partial)"
)


def cache_folder() -> Path:
    return Path(
        os.environ.get("UNCLIFF_CACHE_DIR") or platformdirs.user_cache_dir("uncliff", appauthor=False)
    )


def cache_file(kind: str, *key: object, suffix: str = ".json") -> Path:
    return cache_folder() / f"{kind}-{hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]}{suffix}"


def cache_files() -> list[Path]:
    """Ours alone, since UNCLIFF_CACHE_DIR may name a folder that holds others."""
    return sorted(path for path in cache_folder().glob("*") if _OUR_NAME.fullmatch(path.name))


def read_cached(path: Path, kind: type[_Value]) -> _Value | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise_if_interruption(error)
        return None


def write_cached(path: Path, value: object) -> None:
    with tolerate(OSError, UncliffError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.json.encode(value).decode())


def remove_cached(files: list[Path], folders: list[Path]) -> None:
    try:
        for path in files:
            path.unlink(missing_ok=True)
        for path in folders:
            shutil.rmtree(path)
    except OSError as error:
        raise_if_interruption(error)
        raise UncliffError(f"Cannot remove {error.filename}: {error.strerror}.") from None
