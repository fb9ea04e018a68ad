"""On each family of GPUs, ordinary calls stay on the kernel that stock torch picks."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    (header,) = (x.locate() for x in metadata.files("nvidia-cuda-runtime") if x.name == "cuda.h")
    # The runtime's headers need this one, which its wheel lacks.
    crt = next(x.locate() for x in metadata.files("triton") if x.match("nvidia/include/crt/*"))

    def stub(library, header, prefix, *sources):
        names = set(re.findall(rf"\b{prefix}[A-Z]\w+(?=\s*\()", header.read_text()))
        rest = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
        command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", f"-I{header.parent}", *sources]
        command += [f"-I{crt.parents[1]}"]
        command += [f"-Wl,-soname,{library}", "-o", folder / library, "-x", "c", "-"]
        subprocess.run(command, input=rest, text=True, check=True)
        return str(folder / library)

    runtime = stub(
        "stub.so", header.with_name("cuda_runtime_api.h"), "cuda", HERE / "stub_runtime.cc"
    )
    preloaded = os.environ | {"LD_PRELOAD": f"{runtime}:{stub('libcuda.so.1', header, 'cu')}"}
    preloaded.pop("CUDA_VISIBLE_DEVICES", None)
    return json.loads(
        subprocess.check_output([sys.executable, HERE / "absent_gpus.py"], env=preloaded)
    )


@pytest.mark.parametrize("chip", ["sm80", "sm89", "sm90", "sm100", "sm120"])
def test_the_kernel_is_torchs_unless_that_would_hold_every_score(table, chip):
    for name, ways in table[chip].items():
        expected = "attnfuse" if ways["stock"] == "math" else ways["stock"]
        assert ways["activated"] == ways["drop-in"] == expected, name


def test_the_calls_reach_each_of_torchs_kernels(table):
    kernels = {ways["stock"] for chip in table.values() for ways in chip.values()}
    assert kernels == {"flash", "efficient", "cudnn", "math"}
