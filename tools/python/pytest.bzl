"""pytest targets: one for each test file, and one for a folder's files together."""

load("@host_gpu//:defs.bzl", "HAS_GPU")
load(":venv.bzl", "venv_test")

_GPU_BACKENDS = "//tests:gpu_backends"

_GPU_ENV = ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"]

# Where the user's model cache lies, and how this machine reaches the hub.
_HUB_ENV = [
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_OFFLINE",
    "HOME",
    "HTTPS_PROXY",
    "NO_PROXY",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "XDG_CACHE_HOME",
    "https_proxy",
    "no_proxy",
]

def pytest_test(name, srcs, gpu = False, hub = False, args = [], data = [], deps = [], env_inherit = [], tags = [], timeout = "long", **kwargs):
    """Runs pytest on each file, in a process of its own. It fails unless some case of each passes.

    Args:
      name: The target's name.
      srcs: The test files.
      gpu: Whether it needs a GPU, and so the GPU backends. With no GPU, Bazel shows it as SKIPPED.
      hub: Whether it downloads models. It then runs outside the sandbox, on the user's own cache.
      args: More arguments for pytest.
      data: Files that it reads, helper modules included.
      deps: The libraries that it runs.
      env_inherit: More variables to take from the user.
      tags: Bazel's tags.
      timeout: Bazel's timeout.
      **kwargs: `env`, `shard_count` and the other attributes of a test.
    """
    if gpu:
        tags = tags + ["gpu", "exclusive-if-local"]
        deps = [x for x in deps if x != _GPU_BACKENDS] + [_GPU_BACKENDS]
    if hub:
        tags = tags + ["hub", "no-sandbox", "requires-network"]
    venv_test(
        name = name,
        main = Label(":pytest_main.py"),
        args = (["--each"] if len(srcs) > 1 else []) + ["$(rootpath %s)" % src for src in srcs] + args,
        data = srcs + [Label("//:pyproject.toml")] + data,
        deps = deps,
        env_inherit = env_inherit + (_GPU_ENV if gpu else []) + (_HUB_ENV if hub else []),
        tags = tags,
        target_compatible_with = [Label("@platforms//:incompatible")] if gpu and not HAS_GPU else [],
        timeout = timeout,
        visibility = [Label("//tests/compatibility:__pkg__")],  # for its suite on the oldest torch
        **kwargs
    )

def pytest_suite(name, folder = "tests", overrides = {}, data = [], deps = [], **kwargs):
    """A `pytest_test` for each test_*.py under a folder, named after the file.

    Every other file under the folder is there for each test to import or read. A file with the
    word gpu in its name, such as test_forward_gpu.py, gets `gpu = True`.

    The files that need nothing of their own are also in the target `together`, which imports torch
    only once for them. That is the one that `//...` runs, and their own are tagged manual.

    Args:
      name: The name of the test_suite that holds them all, but for those tagged manual.
      folder: Where the tests lie; "." for the BUILD file's own folder.
      overrides: Arguments for single targets, such as {"test_cpu": {"shard_count": 2}}.
        Their `data` and `deps` add to the suite's; the others replace its.
      data: Files that every test reads, from outside the folder.
      deps: The libraries that every test runs.
      **kwargs: Arguments for every `pytest_test`.
    """
    prefix = "" if folder == "." else folder + "/"
    pattern = prefix + "**/test_*.py"
    support = native.glob(
        [prefix + "**"],
        exclude = [pattern, "BUILD.bazel", "**/__pycache__/**"],
        allow_empty = True,
    )
    sources = {
        src.removeprefix(prefix).removesuffix(".py"): src
        for src in native.glob([pattern], allow_empty = True)
    }
    for test in overrides:
        if test not in sources:
            fail("overrides names %s, but there is no %s%s.py" % (test, prefix, test))
    alike = [test for test in sources if test not in overrides and "gpu" not in test.split("_")]
    alike = alike if len(alike) > 1 else []
    for test, src in sources.items():
        arguments = {"gpu": "gpu" in test.split("_")} | kwargs | overrides.get(test, {})
        if test in alike:
            arguments["tags"] = arguments.get("tags", []) + ["manual"]
        files = depset(support + data + arguments.pop("data", [])).to_list()
        libraries = depset(deps + arguments.pop("deps", [])).to_list()
        pytest_test(name = test, srcs = [src], data = files, deps = libraries, **arguments)
    if alike:
        files = depset(support + data).to_list()
        pytest_test(name = "together", srcs = [sources[test] for test in alike], data = files, deps = deps, **kwargs)
    manual = alike + [test for test in overrides if "manual" in overrides[test].get("tags", [])]
    tests = [test for test in sources if test not in manual] + (["together"] if alike else [])
    native.test_suite(name = name, tests = tests)
