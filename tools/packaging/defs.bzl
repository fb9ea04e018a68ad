"""A folder of packages/ as a library and as a wheel, both described by its pyproject.toml."""

load("@host_tools//:defs.bzl", "PYTHON")
load("@rules_python//python:py_library.bzl", "py_library")
load("//tools/native:defs.bzl", "SAMPLED_TREE")

def _setuptools_impl(ctx):
    output = ctx.actions.declare_directory(ctx.attr.out)
    script = ctx.file._script
    args = ctx.actions.args()
    args.add_all(["-I", "-S", "-B", script, ctx.attr.product, output.path])
    args.add("--packagers", ctx.attr._packagers.label.workspace_root)
    for src in ctx.files.srcs:
        args.add_all("--file", [src, src.short_path.split(ctx.label.package + "/", 1)[1]])
    ctx.actions.run(
        executable = PYTHON,
        arguments = [args],
        inputs = ctx.files.srcs + ctx.files._packagers + [script],
        outputs = [output],
        # A fixed date, the earliest that zip can hold, makes a wheel the same bytes every time.
        env = {"ATTNFUSE_PREBUILT": "1", "SOURCE_DATE_EPOCH": "315532800"},
        mnemonic = "Setuptools",
        progress_message = "Packaging %{label}",
    )
    return [DefaultInfo(files = depset([output]), runfiles = ctx.runfiles([output]))]

_setuptools = rule(
    implementation = _setuptools_impl,
    attrs = {
        "out": attr.string(mandatory = True, doc = "The directory to make."),
        "product": attr.string(mandatory = True, values = ["dist-info", "wheel"]),
        "srcs": attr.label_list(allow_files = True, doc = "The project's files."),
        "_packagers": attr.label(default = "@build_wheels//:packagers"),
        "_script": attr.label(default = ":run_setuptools.py", allow_single_file = True),
    },
)

def _elsewhere_impl(_settings, attr):
    return {"//command_line_option:platform_suffix": "second" if attr.every_object else SAMPLED_TREE}

_elsewhere = transition(
    implementation = _elsewhere_impl,
    inputs = [],
    outputs = ["//command_line_option:platform_suffix"],
)

def _second_build_impl(ctx):
    links = []
    for file in ctx.files.src:
        links.append(ctx.actions.declare_directory(ctx.label.name + "/" + file.short_path))
        ctx.actions.symlink(output = links[-1], target_file = file)
    return [DefaultInfo(files = depset(links), runfiles = ctx.runfiles(links))]

second_build = rule(
    implementation = _second_build_impl,
    doc = "Builds wheels again from their sources, in another output tree.",
    attrs = {
        "every_object": attr.bool(doc = "Otherwise it compiles only each extension's last object."),
        "src": attr.label(mandatory = True, cfg = _elsewhere),
    },
)

def python_package(name, visibility, deps = [], extensions = []):
    """Declares the library `name`, its `wheel`, and the `sources` that pip builds it from.

    Args:
      name: The folder's name.
      visibility: Who may depend on the library.
      deps: The libraries that it imports.
      extensions: Its extension modules.
    """
    metadata = native.glob(["LICENSE", "THIRD_PARTY_NOTICES", "pyproject.toml"], allow_empty = True)
    modules = native.glob(["src/**/*.py"], allow_empty = True)
    typing_files = native.glob(["src/**/*.pyi", "src/**/py.typed"], allow_empty = True)
    native_files = native.glob(["csrc/**", "native.bzl", "setup.py"], allow_empty = True)

    # With this beside the code, importlib.metadata finds the version and the entry points.
    distribution = name if name == "attnfuse" else "attnfuse_" + name
    _setuptools(
        name = "dist_info",
        srcs = metadata,
        out = "src/%s.dist-info" % distribution,
        product = "dist-info",
    )
    py_library(
        name = name,
        srcs = modules,
        data = [":dist_info"] + extensions,
        imports = ["src"],
        visibility = visibility,
        deps = deps,
    )
    native.filegroup(
        name = "sources",
        srcs = metadata + modules + typing_files + native_files,
        visibility = [Label("//:__pkg__")],
    )
    _setuptools(
        name = "wheel",
        srcs = [":sources"] + extensions,
        out = "wheel",
        product = "wheel",
        visibility = ["//visibility:public"],
    )
