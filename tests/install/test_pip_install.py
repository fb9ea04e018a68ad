"""pip installs the product from a git URL, outside the checkout, and a user's script runs on it."""

import os
import shutil
import sysconfig
import tempfile
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
import torch

from tests.install.environments import Environment, run
from tests.install.reusing_compiler import compiler_for_tests
from tests.install.wheels import WHEELS, distribution, files, outside_closure

SITES = 18  # t5-small has six layers each of encoder, decoder and cross attention.


def commit_sources(repository):
    for name in os.environ["ATTNFUSE_SOURCES"].split():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(name, repository / name)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "--force", "."], ["commit", "--message=Sources"]):
        run("git", *settings, *command, cwd=repository)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    env = Environment(tmp_path_factory.mktemp("venv"))
    env.link(outside_closure(["attnfuse", "pybind11", "setuptools"]))
    compiler = compiler_for_tests(tmp_path_factory.mktemp("compiler"))
    with tempfile.TemporaryDirectory() as repository:
        commit_sources(Path(repository))
        env.install("--no-build-isolation", f"git+file://{repository}", CXX=compiler)
    return env


@pytest.fixture(scope="module")
def t5(env):
    script = shutil.copy(Path(__file__).with_name("compile_t5.py"), env.prefix)
    env.run("python", script, "seen.pt")
    return torch.load(env.prefix / "seen.pt")


def best_build():
    """By the operating system's word on the CPU, not the product's."""
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {
        "amx": "amx_bf16",
        "avx512_bf16": "avx512_bf16",
        "avx512": "avx512vl",
        "avx2": "avx2",
        "neon": "asimd",
    }
    return next((build for build, flag in needs.items() if flag in flags), "portable")


def test_every_attention_of_t5_runs_on_the_best_kernel(t5):
    events = Counter(name for name in t5["events"] if name.startswith("attnfuse"))
    assert events == {"attnfuse::attention_forward": SITES, f"attnfuse[cpu:{best_build()}]": SITES}


def test_t5_logits_match_eager(t5):
    assert t5["logits"].shape[0] == 1
    torch.testing.assert_close(t5["logits"], t5["eager_logits"], rtol=1e-5, atol=1e-4)


def test_t5_ran_on_the_installed_copy(t5, env):
    assert t5["modules"]
    assert all(Path(module).is_relative_to(env.prefix) for module in t5["modules"])


def test_the_command_is_installed(env):
    assert "compare" in env.run("attnfuse", "--help")


def test_pip_installs_the_files_of_the_wheels(env):
    def code(contents):
        """A binary holds the paths of its headers, so only its name can be the same."""
        kept = (x for x in contents if ".dist-info/" not in x and "__pycache__" not in x)
        return {name: name.endswith(".so") or contents[name] for name in kept}

    packed = code({name: x for wheel in WHEELS.values() for name, x in files(wheel).items()})
    paths = env.site.glob("attnfuse*/**/*.*")
    installed = code({str(path.relative_to(env.site)): path.read_bytes() for path in paths})
    # It was installed with ATTNFUSE_GPU=0.
    del packed["attnfuse_cudnn/_native" + sysconfig.get_config_var("EXT_SUFFIX")]
    assert installed == packed


def test_pip_installs_the_metadata_of_the_wheels(env):
    (whole,) = metadata.distributions(name="attnfuse", path=[str(env.site)])
    parts = {package: distribution(wheel) for package, wheel in WHEELS.items()}
    requirements = {x for part in parts.values() for x in part.requires}
    assert set(whole.requires) == {x for x in requirements if not x.startswith("attnfuse")}
    assert set(whole.entry_points) == {x for part in parts.values() for x in part.entry_points}
    assert whole.version == parts["core"].version
    assert whole.metadata["License-Expression"] == parts["cpu"].metadata["License-Expression"]
    assert whole.read_text("licenses/LICENSE") == Path("LICENSE").read_text()
    assert "pybind11" in whole.read_text("licenses/packages/cpu/THIRD_PARTY_NOTICES")
