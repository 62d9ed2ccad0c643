"""Compares a finished run's scratch folder with the real files."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from uncliff.isolation.caches import keep_if_cached
from uncliff.isolation.scratch import make_readable
from uncliff.isolation.tree import REST, ShadowTree, referent
from uncliff.model.report import FileWrite


def collect_writes(folder: Path) -> list[FileWrite]:
    """Lists what the command wrote, with a new folder as one entry. Caches among it go to their real places."""
    make_readable(folder)
    layers = [
        (Path(os.fsdecode(each.read_bytes())), each.parent / "upper") for each in folder.glob("layers/*/path")
    ]
    trees = [(Path(ShadowTree(str(folder), []).seen_as(str(each))), each) for each in folder.glob("tree*")]
    found = [write for real, upper in layers for write in _compare(upper, real, is_overlay=True, whole=False)]
    found += [write for real, top in trees for write in _compare(top, real, is_overlay=False, whole=False)]
    return sorted(found, key=lambda write: (Path(write.path).is_absolute(), write.path))


def _compare(written: Path, real: Path, *, is_overlay: bool, whole: bool) -> Iterator[FileWrite]:
    """Compares a folder. It is `whole` if it hides every real entry that it lacks."""
    names = _names(written)
    whole = (whole or _is_opaque(written)) if is_overlay else REST not in names
    for name in _names(real) - names if whole and real.name != "__pycache__" else ():
        yield FileWrite(_shown(real / name), "deleted")
    for name in names - {REST}:
        with contextlib.suppress(OSError):
            new, old = written / name, real / name
            status, source = new.lstat(), referent(str(new))
            if stat.S_ISCHR(status.st_mode):  # An overlay's mark for a removed entry.
                yield FileWrite(_shown(old), "deleted")
            elif source == str(old) or keep_if_cached(new, old):
                continue
            elif stat.S_ISDIR(status.st_mode) and old.is_dir():
                yield from _compare(new, old, is_overlay=is_overlay, whole=whole)
            elif os.path.lexists(old):
                if not _is_same(new, old):
                    yield FileWrite(_shown(old), "changed", _size(new, old))
            elif (size := _size(new, old)) or not _is_litter(new, old):
                yield FileWrite(_shown(old) + os.sep * stat.S_ISDIR(status.st_mode), "created", size)


def _size(written: Path, real: Path) -> int:
    status = written.lstat()
    if stat.S_ISDIR(status.st_mode):
        names = (name for name in _names(written) if not keep_if_cached(written / name, real / name))
        return sum(_size(written / name, real / name) for name in names)
    return status.st_size if stat.S_ISREG(status.st_mode) and not referent(str(written)) else 0


def _is_litter(written: Path, real: Path) -> bool:
    """Tells whether a new entry that holds no data is only a library's leftover."""
    temporary = (Path(tempfile.gettempdir()).resolve(), Path("/dev/shm"))
    return real.name in ("__pycache__", ".locks") or real.parent in temporary or written.is_socket()


def _is_same(written: Path, real: Path) -> bool:
    if written.is_symlink():
        return real.is_symlink() and written.readlink() == real.readlink()
    new, old = written.lstat(), real.lstat()
    return (new.st_size, new.st_mtime_ns, new.st_mode) == (old.st_size, old.st_mtime_ns, old.st_mode)


def _is_opaque(folder: Path) -> bool:
    assert sys.platform == "linux"
    with contextlib.suppress(OSError):
        return any(name.endswith(".overlay.opaque") for name in os.listxattr(folder))
    return False


def _names(folder: Path) -> set[str]:
    with contextlib.suppress(OSError):
        return {each.name for each in folder.iterdir()}
    return set()


def _shown(path: Path) -> str:
    with contextlib.suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return str(path).encode(errors="replace").decode()
