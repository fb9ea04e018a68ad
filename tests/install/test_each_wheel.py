"""Each wheel does its job in a new venv, with only the packages that it declares."""

import json
import shutil
from pathlib import Path

import pytest

from tests.install.environments import Environment
from tests.install.wheels import WHEELS, distribution, outside_closure


@pytest.fixture
def install(tmp_path):
    """pip takes the named packages by path, and what they require of ours from beside them."""

    def install(*packages):
        env = Environment(tmp_path)
        env.link(outside_closure(distribution(WHEELS[name]).name for name in packages))
        links = [f"--find-links={wheel.parent}" for wheel in WHEELS.values()]
        env.install("--no-compile", *links, *(WHEELS[name] for name in packages))
        shutil.copy(Path(__file__).with_name("jobs.py"), tmp_path)
        return env

    return install


@pytest.mark.sweep(each=[], at_least=2, always=lambda packages, job: packages == "ops cpu")
@pytest.mark.parametrize(
    ("packages", "job"),
    [
        ("core", "core"),
        ("cudnn", "accept_a_gpu attnfuse_cudnn"),
        ("triton", "accept_a_gpu attnfuse_triton"),
        ("ops sdpa", "ops sdpa"),
        ("ops", "ops reference"),
        ("ops cpu", "ops cpu"),
        ("inductor cpu", "inductor"),
        ("te cpu", "te"),
        ("flash cpu", "flash"),
        ("export", "export"),
    ],
)
def test_a_wheel_does_its_job(install, packages, job):
    env = install(*packages.split())
    assert not any((env.site / name).exists() for name in ("attnfuse", "numpy", "rich"))
    env.run("python", "jobs.py", *job.split())


@pytest.mark.parametrize("package", ["reference", "cpu"])
def test_a_wheel_needs_no_compiler_and_no_triton(install, package):
    env = install(package)
    env.unlink("triton")  # which torch's CUDA builds bring
    job = "attend_with_no_compiler", f"attnfuse_{package}"
    env.run("python", "jobs.py", *job, PATH=str(env.bin))


def test_all_of_them_run_compare(install):
    env = install(*WHEELS)
    env.run("python", "jobs.py", "save_a_model", "model")
    result = json.loads(env.run("attnfuse", "compare", "model", "--length=12", "--json"))
    ours = result["runs"][-1]
    assert (ours["name"], ours["sites_fused"]) == ("attnfuse", 1)
    assert [kernel["backend"] for kernel in ours["kernels"]] == ["cpu"]
    assert ours["max_difference"] < 1e-5
