"""What each wheel says of itself is true."""

import ast
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from tests.install.wheels import WHEELS, distribution, files

each_package = pytest.mark.parametrize("package", WHEELS)

# The variables that list the licences of what is compiled into each extension.
NOTICES = {
    "cpu": ["PYBIND11_NOTICES"],
    "ops": ["PYBIND11_NOTICES"],
    "cudnn": ["PYBIND11_NOTICES", "CUDA_NOTICES"],
}

# From PEP 599's list of what every manylinux system has.
SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}


def import_name(package):
    return package if package == "attnfuse" else f"attnfuse_{package}"


def test_each_package_has_a_wheel_of_the_modules_version():
    version = re.search(r'version = "(.+)"', Path("MODULE.bazel").read_text())[1]
    folders = [path.parent.name for path in Path().glob("packages/*/pyproject.toml")]
    names = sorted(wheel.name.split("-")[:2] for wheel in WHEELS.values())
    assert names == sorted([import_name(folder), version] for folder in folders)
    for wheel in WHEELS.values():
        ours = [text for text in distribution(wheel).requires if text.startswith("attnfuse")]
        assert all(Requirement(text).specifier == f"=={version}" for text in ours)


@each_package
def test_a_wheel_holds_its_package_and_says_that_it_is_typed(package):
    source = Path("packages", package, "src")
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    assert f"{import_name(package)}/py.typed" in expected
    packed = {x for x in files(WHEELS[package]) if not re.search(r"\.dist-info/|\.so$", x)}
    assert packed == expected


@each_package
def test_the_tag_says_what_the_binaries_need(package, tmp_path):
    (tag,) = parse_wheel_filename(WHEELS[package].name)[3]
    assert tag in set(sys_tags())
    assert f"Tag: {tag}\n" in distribution(WHEELS[package]).read_text("WHEEL")
    binaries = [content for name, content in files(WHEELS[package]).items() if name.endswith(".so")]
    assert len(binaries) == (package in NOTICES)
    if not binaries:
        assert str(tag) == "py3-none-any"
        return

    assert tag.interpreter == tag.abi == "cp{}{}".format(*sys.version_info)
    (tmp_path / "binary").write_bytes(binaries[0])
    needs = subprocess.check_output(["readelf", "-dVW", tmp_path / "binary"], text=True)
    assert set(re.findall(r"\(NEEDED\).*\[(lib.+?)\.so", needs)) <= SYSTEM_LIBRARIES
    assert not re.search("RPATH|RUNPATH", needs)
    promised = re.fullmatch(rf"manylinux_2_(\d+)_{platform.machine()}", tag.platform)
    assert int(promised[1]) >= max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs)))


@each_package
def test_a_wheel_declares_what_it_imports(package):
    imported = set()
    for name, content in files(WHEELS[package]).items():
        for node in ast.walk(ast.parse(content)) if name.endswith(".py") else ():
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    requirements = map(Requirement, distribution(WHEELS[package]).requires)
    declared = {each.name.replace("-", "_") for each in requirements}
    if package == "triton":  # torch pins the one that it works with, so ours could only clash.
        declared.add("triton")
    assert imported - {import_name(package), *sys.stdlib_module_names} <= declared


@each_package
def test_a_wheel_carries_its_licences(package):
    info = distribution(WHEELS[package])
    assert info.metadata["License-Expression"].split(" AND ")[0] == "Apache-2.0"
    texts = {x: info.read_text(f"licenses/{x}") for x in info.metadata.get_all("License-File")}
    assert texts.pop("LICENSE") == Path("LICENSE").read_text()
    assert [*texts] == ["THIRD_PARTY_NOTICES"] * (package in NOTICES)
    for path in (path for name in NOTICES.get(package, ()) for path in os.environ[name].split()):
        is_there = Path(path).read_text().strip() in texts["THIRD_PARTY_NOTICES"]
        assert is_there, f"packages/{package}/THIRD_PARTY_NOTICES lacks {path}"
