"""What travels to the GPU host: what Bazel built, and the means to bind it to another Python."""

import hashlib
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
FOLDER = ROOT / ".gpu_check"
MAX_BYTES = 40_000_000

_TARGET = "//tools/gpu:bundle"
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


def prepare() -> int:
    """Fills `FOLDER`, and returns its size."""

    def bazel(*arguments: str) -> str:
        command = [str(ROOT / "tools/bazel"), *arguments]
        return subprocess.run(
            command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    bazel("build", _TARGET)
    places = dict(
        line.split(": ") for line in bazel("info", "execution_root", "output_base").splitlines()
    )
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in bazel("cquery", "--output=files", _TARGET).splitlines():
        # external/REPOSITORY/..., or bazel-out/CONFIGURATION/bin/...
        external = name.startswith("external/")
        source = Path(places["output_base" if external else "execution_root"], name)
        target = FOLDER.joinpath(*Path(name).parts[2 if external else 3 :])
        for file in source.iterdir() if source.is_dir() else [source]:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    (FOLDER / "fingerprint").write_text(_fingerprint())

    size = sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file())
    if size > MAX_BYTES:
        raise SystemExit(f"{FOLDER} holds {size} bytes, but may hold only {MAX_BYTES}.")
    return size


def install(site: Path) -> None:
    """Lays every package out in `site`, with the Python sources as they are in the tree now."""
    if (FOLDER / "fingerprint").read_text() != _fingerprint():
        raise SystemExit(f"{FOLDER} is for other C++ or another CPU: run --prepare again.")
    for wheel in FOLDER.glob("packages/*/wheel/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site, [n for n in archive.namelist() if not n.endswith(".py")])
    for source in ROOT.glob("packages/*/src"):
        shutil.copytree(source, site, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.so"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: _bind(path.parent, site), ROOT.glob("packages/*/native.bzl")))


def _bind(package: Path, site: Path) -> None:
    """Only the object called "module" depends on Python, and it compiles in seconds."""
    description = runpy.run_path(str(package / "native.bzl"))
    extension = site / (description["MODULE"].replace(".", "/") + _SUFFIX)
    if extension.exists():
        return
    command = [*shlex.split(os.environ.get("CXX", "g++")), "-shared", "-o", str(extension)]
    command += ["-fPIC", "-fvisibility=hidden", "-isystem", sysconfig.get_path("include")]
    command += ["-isystem", str(FOLDER / "pybind11/include")]
    for name, source, flags in description["objects"](platform.machine()):
        prebuilt = FOLDER / "packages" / package.name / f"native_{name}.o"
        command += [*flags, str(package / source)] if name == "module" else [str(prebuilt)]
    subprocess.run([*command, *map(str, FOLDER.rglob("*.a"))], check=True)


def _fingerprint() -> str:
    sources = sorted([*ROOT.glob("packages/*/csrc/**/*.*"), *ROOT.glob("packages/*/native.bzl")])
    contents = b"".join(path.read_bytes() for path in sources)
    return hashlib.sha256(platform.machine().encode() + contents).hexdigest()
