"""Keeps the downloads and compiled code that outlast a run, so that nothing is fetched or built twice."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from uncliff.system.cache import cache_folder

_CACHE_VARIABLES = """
    HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_XET_CACHE HF_ASSETS_CACHE
    TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME TORCH_EXTENSIONS_DIR PYTORCH_KERNEL_CACHE_PATH
    TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR MIOPEN_USER_DB_PATH MIOPEN_CUSTOM_CACHE_DIR CUDA_CACHE_PATH
    TFHUB_CACHE_DIR TFDS_DATA_DIR PYTHONPYCACHEPREFIX CUDA_MPS_PIPE_DIRECTORY
""".split()  # noqa: SIM905
_IN_USER_CACHE = (
    "torch/kernels torch_extensions miopen comgr whisper clip kagglehub vllm flashinfer matplotlib"
)
_IN_HOME = ".config/miopen .miopen/db .miopen/cache .nv/ComputeCache tensorflow_datasets"
_CACHE_NAME = re.compile(
    r"cache|hugging|(?<![a-z])(hf|hub|tfds|tfhub|mps)(?![a-z])|tensorflow_datasets|triton|inductor|miopen"
    r"|^\.?(torch|keras)$",
    re.I,
)
# What the libraries themselves put at the top of their caches: locks, hashes, and names of their own.
_CACHE_ENTRY = re.compile(
    r"\..*|.*\.(lock|u?[fk]?db|u?f?db\.txt)|(models|datasets|spaces)--.+|.+___.+|[0-9a-f]{32,}.*|[A-Z2-7]{52}"
    r"|[a-z2-7]{2}|\d[\d.]*|py3\d+_\w+|version.*\.txt|CACHEDIR\.TAG|downloads|locks|fxgraph|aotautograd|triton"
    r"|cache|precompiled_headers|\w+_modules|__init__\.py|trusted_list|index"
)
_HUB_DOWNLOAD = re.compile(r"(models|datasets|spaces)--.+")


def cache_folders() -> list[Path]:
    """Lists the folders in which writes are real. They need not exist yet."""
    home, temporary = Path.home(), Path(tempfile.gettempdir())

    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")

    def parts(variable: str, default: Path | None, names: str) -> list[Path]:
        """Lists folders below the one that a variable names, but for those that hold the user's own files."""
        if not (value := os.environ.get(variable)):
            return [default / name for name in names.split()] if default else []
        root = Path(os.path.abspath(os.path.expanduser(value)))
        is_named_as_cache = _CACHE_NAME.search(root.name) and root != Path.cwd()
        return [root / name for name in names.split() if is_named_as_cache or _holds_only_cache(root / name)]

    folders = [
        cache_folder(),
        *(folder for variable in _CACHE_VARIABLES for folder in parts(variable, None, ".")),
        *parts("HF_HOME", user_cache / "huggingface", "hub datasets modules xet assets"),
        *parts("TORCH_HOME", user_cache / "torch", "hub"),
        *parts("KERAS_HOME", home / ".keras", "datasets models"),
        Path(os.environ.get("TRITON_HOME") or home, ".triton", "cache"),
        *(user_cache / name for name in _IN_USER_CACHE.split()),
        *(home / name for name in _IN_HOME.split()),
        *(temporary / name for name in (inductor_folder().name, "tfhub_modules", "nvidia-mps")),
    ]
    own = [each.resolve() for each in (Path.cwd(), home, temporary)]
    real = {Path(os.path.realpath(os.path.expanduser(each))) for each in folders}
    return sorted(each for each in real if not any(folder.is_relative_to(each) for folder in own))


def _holds_only_cache(folder: Path) -> bool:
    """Tells a cache from a folder such as /scratch/NAME, which a variable names but which also holds results."""
    if folder.name in ("hub", "xet"):
        return True
    with contextlib.suppress(OSError):
        return all(_CACHE_ENTRY.fullmatch(each.name) for each in folder.iterdir())
    return True


def inductor_folder() -> Path:
    """Gives the folder that Inductor uses when no variable names one."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = "unknown_user" if sys.platform == "win32" else f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))


def create_folders(folders: list[Path]) -> list[Path]:
    """Makes those that are missing, since only an existing folder can be exempted. Gives them, parents first."""
    created = []
    for folder in folders:
        with contextlib.suppress(OSError):
            for each in (*reversed(folder.parents), folder):
                if not each.exists():
                    each.mkdir()
                    created.append(each)
    return created


def keep_if_cached(written: Path, real: Path) -> bool:
    """Moves a cache that lies outside the known folders to its real place. Tells whether it was one."""
    is_download = _HUB_DOWNLOAD.fullmatch(real.name) and (written / "snapshots").is_dir()
    is_bytecode = real.parent.name == "__pycache__" and real.suffix == ".pyc"
    if (is_download and not real.exists()) or (is_bytecode and _is_installed(real)):
        with contextlib.suppress(OSError):
            real.parent.mkdir(parents=True, exist_ok=True)
            # Across disks a move is a copy, which must not be seen half done.
            with tempfile.TemporaryDirectory(dir=real.parent, prefix=".uncliff-") as staging:
                Path(shutil.move(written, Path(staging, real.name))).replace(real)
            return True
    return is_bytecode


def _is_installed(bytecode: Path) -> bool:
    libraries = (Path(os.__file__).resolve().parent, Path(__file__).resolve().parents[1])
    in_library = {"site-packages", "dist-packages"} & set(bytecode.parts)
    return bool(in_library or any(map(bytecode.is_relative_to, libraries))) and bytecode.parents[1].is_dir()
