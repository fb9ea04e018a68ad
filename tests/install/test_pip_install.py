"""pip installs the product from a git URL, outside the checkout, and a user's script runs on it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import torch

SITES = 18  # t5-small has six layers each of encoder, decoder and cross attention.


def run(*command, cwd):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "ATTNFUSE_CPU_ISA")}
    return subprocess.run(
        command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def commit_sources(repository):
    for name in os.environ["ATTNFUSE_SOURCES"].split():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(name, repository / name)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "--force", "."], ["commit", "--message=Sources"]):
        run("git", *settings, *command, cwd=repository)


def site_packages(prefix):
    return Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """A new venv with the product in it. It borrows torch and the rest from this interpreter."""
    prefix = tmp_path_factory.mktemp("venv")
    venv.create(prefix, symlinks=True)
    (site_packages(prefix) / "borrowed.pth").write_text(str(site_packages(sys.prefix)))
    with tempfile.TemporaryDirectory() as repository:
        commit_sources(Path(repository))
        install = ["-m", "pip", "install", "--no-index", "--no-build-isolation"]
        run(prefix / "bin/python", *install, f"git+file://{repository}", cwd=prefix)
    return prefix


@pytest.fixture(scope="module")
def t5(prefix):
    script = shutil.copy(Path(__file__).with_name("compile_t5.py"), prefix)
    run(prefix / "bin/python", script, "seen.pt", cwd=prefix)
    return torch.load(prefix / "seen.pt")


def best_build():
    """By the operating system's word on the CPU, not the product's."""
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {"avx512_bf16": "avx512_bf16", "avx512": "avx512vl", "avx2": "avx2"}
    return next((build for build, flag in needs.items() if flag in flags), "portable")


def test_every_attention_of_t5_runs_on_the_best_kernel(t5):
    events = Counter(name for name in t5["events"] if name.startswith("attnfuse"))
    assert events == {"attnfuse::attention_forward": SITES, f"attnfuse[cpu:{best_build()}]": SITES}


def test_t5_logits_match_eager(t5):
    assert t5["logits"].shape[0] == 1
    torch.testing.assert_close(t5["logits"], t5["eager_logits"], rtol=1e-5, atol=1e-4)


def test_t5_ran_on_the_installed_copy(t5, prefix):
    assert t5["modules"]
    assert all(Path(module).is_relative_to(prefix) for module in t5["modules"])


def test_the_command_is_installed(prefix):
    assert "compare" in run(prefix / "bin/attnfuse", "--help", cwd=prefix)


def test_the_wheels_hold_what_pip_installs(prefix):
    wheels = [next(Path(folder).glob("*.whl")) for folder in os.environ["ATTNFUSE_WHEELS"].split()]
    packed = [name for wheel in wheels for name in zipfile.ZipFile(wheel).namelist()]
    site = site_packages(prefix)
    installed = [str(path.relative_to(site)) for path in site.glob("attnfuse*/**/*.*")]

    def code(names):
        return sorted(n for n in names if ".dist-info/" not in n and "__pycache__" not in n)

    # With no index to get NVIDIA's wheels from, pip leaves the cuDNN extension out.
    cudnn_extension = "attnfuse_cudnn/_native" + sysconfig.get_config_var("EXT_SUFFIX")
    assert code(packed) == code([*installed, cudnn_extension])
