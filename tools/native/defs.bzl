"""Rules for Python extensions in C++ and CUDA. They call the host's compiler, and need no rules_cc."""

load("@host_tools//:defs.bzl", "CXX", "EXT_SUFFIX", "MACHINE", "MISSING")

NativeInfo = provider(
    doc = "What a target gives to the compiles and the link that depend on it.",
    fields = {
        "archives": "depset of static libraries, which are linked after every object",
        "hdrs": "depset of headers",
        "includes": "depset of include directories",
        "objects": "depset of objects, in link order",
    },
)

# The compiler finds its assembler and linker here.
_ENV = {"PATH": CXX.rpartition("/")[0] + ":/usr/bin:/bin"}

_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]

_CUDA = Label(":cuda_toolchain_type")

_DEPS = attr.label_list(providers = [NativeInfo])

def _with_deps(ctx, hdrs = [], includes = [], objects = [], archives = []):
    deps = [dep[NativeInfo] for dep in ctx.attr.deps]
    return NativeInfo(
        archives = depset(archives, transitive = [dep.archives for dep in deps]),
        hdrs = depset(hdrs, transitive = [dep.hdrs for dep in deps]),
        includes = depset(includes, transitive = [dep.includes for dep in deps]),
        objects = depset(objects, transitive = [dep.objects for dep in deps], order = "topological"),
    )

def _header_library_impl(ctx):
    root = ctx.attr.hdrs.label.workspace_root
    return [_with_deps(ctx, ctx.files.hdrs, [root + "/" + path for path in ctx.attr.includes])]

header_library = rule(
    implementation = _header_library_impl,
    doc = "Headers from an external repository, included as system headers.",
    attrs = {
        "deps": _DEPS,
        "hdrs": attr.label(mandatory = True),
        "includes": attr.string_list(doc = "Relative to the root of the headers' repository."),
    },
)

def _compile(ctx, compiler, flags, mnemonic, tools = depset()):
    if MISSING:
        fail(MISSING)
    headers = _with_deps(ctx, ctx.files.hdrs)
    output = ctx.actions.declare_file(ctx.label.name + ".o")
    args = ctx.actions.args()
    args.add_all(flags + ctx.attr.copts)
    args.add_all(headers.includes, before_each = "-isystem")
    args.add("-c", ctx.file.src).add("-o", output)
    ctx.actions.run(
        executable = compiler,
        arguments = [args],
        inputs = depset([ctx.file.src, ctx.file._cxx_version], transitive = [headers.hdrs, tools]),
        outputs = [output],
        env = _ENV,
        mnemonic = mnemonic,
        progress_message = "Compiling %{label}",
    )
    return output

# The output tree of a `second_build` that takes the first build's objects, but for a sample.
SAMPLED_TREE = "sampled"

_TREE = "//command_line_option:platform_suffix"

def _reuse_impl(settings, attr):
    return {_TREE: None if settings[_TREE] == SAMPLED_TREE and not attr.sampled else settings[_TREE]}

_reuse = transition(implementation = _reuse_impl, inputs = [_TREE], outputs = [_TREE])

_OBJECT_ATTRS = {
    "copts": attr.string_list(),
    "deps": _DEPS,
    "hdrs": attr.label_list(allow_files = True),
    "sampled": attr.bool(doc = "Whether every `second_build` compiles it again."),
    "src": attr.label(mandatory = True, allow_single_file = [".cc", ".cu"]),
    # An input only so that a new compiler rebuilds everything.
    "_cxx_version": attr.label(default = "@host_tools//:cxx_version.txt", allow_single_file = True),
}

def _cxx_object_impl(ctx):
    output = _compile(ctx, CXX, _HOST_FLAGS, "CppCompile")
    return [DefaultInfo(files = depset([output])), _with_deps(ctx, objects = [output])]

cxx_object = rule(
    implementation = _cxx_object_impl,
    doc = "One source file, compiled with its own flags.",
    attrs = _OBJECT_ATTRS,
    cfg = _reuse,
)

def _cuda_toolchain_impl(ctx):
    return [platform_common.ToolchainInfo(
        cudart = ctx.file.cudart,
        files = depset(ctx.files.files),
        nvcc = ctx.file.nvcc,
    )]

cuda_toolchain = rule(
    implementation = _cuda_toolchain_impl,
    doc = "nvcc, for a `toolchain` of the type //tools/native:cuda_toolchain_type.",
    attrs = {
        "cudart": attr.label(mandatory = True, allow_single_file = [".a"]),
        "files": attr.label(mandatory = True, doc = "All that nvcc runs or includes."),
        "nvcc": attr.label(mandatory = True, allow_single_file = True),
    },
)

def _cuda_object_impl(ctx):
    cuda = ctx.toolchains[_CUDA]
    flags = ["-ccbin", CXX, "-Xcompiler=" + ",".join(_HOST_FLAGS)]

    # nvcc would put random numbers and its process id into the names of symbols.
    flags += ["--frandom-seed=" + ctx.label.name, "--objdir-as-tempdir"]
    output = _compile(ctx, cuda.nvcc, flags, "CudaCompile", cuda.files)
    return [DefaultInfo(files = depset([output])), _with_deps(ctx, objects = [output], archives = [cuda.cudart])]

cuda_object = rule(
    implementation = _cuda_object_impl,
    doc = "One CUDA source file. Whatever links it also gets CUDA's static runtime.",
    attrs = _OBJECT_ATTRS,
    cfg = _reuse,
    toolchains = [_CUDA],
)

def _py_extension_impl(ctx):
    info = _with_deps(ctx)
    objects = info.objects.to_list() + info.archives.to_list()
    output = ctx.actions.declare_file("src/" + ctx.attr.module.replace(".", "/") + EXT_SUFFIX)
    ctx.actions.run(
        executable = CXX,
        arguments = [ctx.actions.args().add("-shared").add_all(objects).add("-o", output)],
        inputs = objects,
        outputs = [output],
        env = _ENV,
        mnemonic = "CppLink",
        progress_message = "Linking %{label}",
    )
    return [DefaultInfo(files = depset([output]), runfiles = ctx.runfiles([output]))]

py_extension = rule(
    implementation = _py_extension_impl,
    doc = "Links objects into an extension module, in its place under the package's src/.",
    attrs = {
        "deps": _DEPS,
        "module": attr.string(mandatory = True, doc = "The name that Python imports."),
    },
)

def native_extension(name, module, objects, deps = []):
    """The extension that a package's native.bzl describes, as pip would build it.

    Args:
      name: The target's name.
      module: native.bzl's `MODULE`.
      objects: native.bzl's `objects`, a function from the machine to (name, source, flags).
      deps: Header libraries, besides pybind11.
    """
    targets = []
    for object_name, source, flags in objects(MACHINE):
        targets.append("%s_%s" % (name, object_name))
        (cuda_object if source.endswith(".cu") else cxx_object)(
            name = targets[-1],
            src = source,
            hdrs = native.glob(["csrc/**/*.h"]),
            copts = flags,
            sampled = object_name == objects(MACHINE)[-1][0],
            deps = deps + [Label("//third_party/python:pybind11")],
        )
    native.filegroup(name = name + "_objects", srcs = targets, visibility = [Label("//tools/gpu:__pkg__")])
    py_extension(name = name, module = module, deps = targets)
