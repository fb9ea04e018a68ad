"""Bazel builds and runs examples/downstream, in a copy of the checkout and with empty caches."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.install.environments import Environment, run
from tests.install.reusing_compiler import compiler_for_tests
from tests.install.wheels import outside_closure
from tools.gpu.discovery import gpu_test_files

CHECKOUT = Path("MODULE.bazel").resolve().parent


class Downstream:
    """The module's Python has no package, so torch can only arrive through Bazel."""

    def __init__(self, scratch):
        self.root, self.output_base = scratch / "attnfuse", scratch / "output"
        listed = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in run("git", *listed, cwd=CHECKOUT).split("\0"):
            if (CHECKOUT / name).is_file():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / name, self.root / name, follow_symlinks=False)

        self.python, self.torch = Environment(scratch / "python"), Environment(scratch / "torch")
        self.torch.link(outside_closure(["torch"]))

        # A user's Bazel gets rules_python from the registry, which a test can't count on.
        standins = (self.root / "third_party/standins/bazelrc").read_text()
        self.bazelrc = scratch / "bazelrc"
        self.bazelrc.write_text(
            standins.replace("%workspace%", str(self.root))
            + "startup --max_idle_secs=300\n"
            + "startup --host_jvm_args=-XX:TieredStopAtLevel=1\n"  # too short a life to optimise
            + "common --lockfile_mode=off --repository_disable_download\n"
            + "build --sandbox_add_mount_pair=/tmp\n"
        )

    def bazel(self, *arguments, **variables):
        startup = f"--output_base={self.output_base}", f"--bazelrc={self.bazelrc}"
        return run(
            self.root / "tools/bazel",
            *startup,
            *arguments,
            cwd=self.root / "examples/downstream",
            ATTNFUSE_PYTHON=sys.executable,
            TORCH_SITE=str(self.torch.site),
            **variables,
        )

    def run(self, name, **variables):
        self.bazel("build", f"//:{name}", **variables)
        program = self.root / "examples/downstream/bazel-bin" / name
        return run(program, cwd=self.root, PATH=f"{self.python.bin}:{os.defpath}")

    def fetched(self):
        """The repositories of attnfuse's module extensions that are on disk."""
        found = self.output_base.glob("external/attnfuse++*")
        return {path.name.rpartition("+")[2] for path in found}

    def query(self, expression):
        labels = self.bazel("query", expression).split()
        return {label.removeprefix("@attnfuse") for label in labels}


@pytest.fixture(scope="module")
def downstream(tmp_path_factory):
    module = Downstream(tmp_path_factory.mktemp("downstream"))
    yield module
    module.bazel("clean", "--expunge")  # It also ends the server.


# No CUDA toolchain, and none of our own torch.
FETCHED = {"build_wheels", "host_gpu", "host_tools"}


def test_the_reference_alone_needs_no_compiler_and_fetches_no_cuda(downstream):
    printed = downstream.run("reference_alone", CXX="no-such-compiler")
    assert f"agrees with {downstream.torch.site}/torch/" in printed
    assert downstream.fetched() == FETCHED


def test_a_kernel_says_that_it_needs_a_compiler(downstream, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        downstream.run("ops_on_cpu", CXX="no-such-compiler")
    assert "installed: 'no-such-compiler' was not found" in capfd.readouterr().err


def test_the_ops_run_on_the_cpu_kernel(downstream, tmp_path):
    printed = downstream.run("ops_on_cpu", CXX=compiler_for_tests(tmp_path))
    assert "agree with torch. Backends: cpu, reference\n" in printed
    assert downstream.fetched() == FETCHED


def test_only_the_documented_targets_are_public(downstream):
    section = (CHECKOUT / "docs/building.md").read_text().split("### Public targets")[1]
    table = section.split("\n\n")[1]
    labels = re.findall(r"`(//\S+)`", "".join(row.split("|")[1] for row in table.splitlines()))
    packages = [path.name for path in CHECKOUT.glob("packages/*")]
    documented = {label.replace("NAME", name) for label in labels for name in packages}
    documented = {x if ":" in x else f"{x}:{x.rpartition('/')[2]}" for x in documented}

    # `visible` takes two modules' root packages for one, and anyone may name a package_group.
    outsider = downstream.root / "examples/downstream/outsider"
    outsider.mkdir()
    (outsider / "BUILD.bazel").write_text('filegroup(name = "outsider")')
    targets = "@attnfuse//...:* except kind('package group', @attnfuse//...:*)"
    assert downstream.query(f"visible(//outsider, {targets})") == documented


def test_gpu_check_finds_every_test_that_is_tagged_gpu(downstream):
    tagged = downstream.query(r"labels(data, attr(tags, '\bgpu\b', tests(@attnfuse//...)))")
    paths = {Path(label.lstrip("/:").replace(":", "/")) for label in tagged}
    assert {path for path in paths if path.match("test_*.py")} == {*gpu_test_files(downstream.root)}
