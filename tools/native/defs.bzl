"""Rules for Python extensions in C++. They call the host's compiler, and need no rules_cc."""

load("@host_tools//:defs.bzl", "CXX", "EXT_SUFFIX", "MACHINE")

NativeInfo = provider(
    doc = "What a target gives to the compiles and the link that depend on it.",
    fields = {
        "hdrs": "depset of headers",
        "includes": "depset of include directories",
        "objects": "depset of objects and archives, in link order",
    },
)

# The compiler finds its assembler and linker here.
_ENV = {"PATH": CXX.rpartition("/")[0] + ":/usr/bin:/bin"}

_DEPS = attr.label_list(providers = [NativeInfo])

def _with_deps(ctx, hdrs = [], includes = [], objects = []):
    deps = [dep[NativeInfo] for dep in ctx.attr.deps]
    return NativeInfo(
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

def _cxx_object_impl(ctx):
    headers = _with_deps(ctx, ctx.files.hdrs)
    output = ctx.actions.declare_file(ctx.label.name + ".o")
    args = ctx.actions.args()
    args.add_all(["-fPIC", "-fvisibility=hidden"] + ctx.attr.copts)
    args.add_all(headers.includes, before_each = "-isystem")
    args.add("-c", ctx.file.src).add("-o", output)
    ctx.actions.run(
        executable = CXX,
        arguments = [args],
        inputs = depset([ctx.file.src, ctx.file._cxx_version], transitive = [headers.hdrs]),
        outputs = [output],
        env = _ENV,
        mnemonic = "CppCompile",
        progress_message = "Compiling %{label}",
    )
    return [DefaultInfo(files = depset([output])), _with_deps(ctx, objects = [output])]

cxx_object = rule(
    implementation = _cxx_object_impl,
    doc = "One source file, compiled with its own flags.",
    attrs = {
        "copts": attr.string_list(),
        "deps": _DEPS,
        "hdrs": attr.label_list(allow_files = True),
        "src": attr.label(mandatory = True, allow_single_file = [".cc"]),
        # An input only so that a new compiler rebuilds everything.
        "_cxx_version": attr.label(default = "@host_tools//:cxx_version.txt", allow_single_file = True),
    },
)

def _py_extension_impl(ctx):
    objects = _with_deps(ctx).objects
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
        cxx_object(
            name = targets[-1],
            src = source,
            hdrs = native.glob(["csrc/**/*.h"]),
            copts = flags,
            deps = deps + [Label("//third_party/python:pybind11")],
        )
    py_extension(name = name, module = module, deps = targets)
