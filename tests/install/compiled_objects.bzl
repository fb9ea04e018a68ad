"""Bazel's C++ objects, each with what it was compiled from, for reusing_compiler.py."""

_CompilesInfo = provider(doc = "The C++ compiles under a target.", fields = ["files"])

def _record(ctx, action):
    (compiled,) = action.outputs.to_list()
    command = action.argv[:-2]  # without `-o OBJECT`
    arguments = ctx.actions.declare_file(compiled.basename + ".arguments")
    ctx.actions.write(arguments, json.encode(command[1:]))
    text = ctx.actions.declare_file(compiled.basename + ".text")
    ctx.actions.run(
        executable = command[0],
        arguments = command[1:] + ["-E", "-P", "-o", text.path],
        inputs = action.inputs,
        outputs = [text],
        env = action.env,
        mnemonic = "CppPreprocess",
    )
    return [compiled, arguments, text]

def _compiles_impl(target, ctx):
    deps = getattr(ctx.rule.attr, "deps", []) + getattr(ctx.rule.attr, "data", [])
    own = [_record(ctx, action) for action in target.actions if action.mnemonic == "CppCompile"]
    below = [dep[_CompilesInfo].files for dep in deps if _CompilesInfo in dep]
    return [_CompilesInfo(files = depset([file for files in own for file in files], transitive = below))]

_compiles = aspect(implementation = _compiles_impl, attr_aspects = ["data", "deps"])

def _compiled_objects_impl(ctx):
    files = ctx.attr.src[_CompilesInfo].files
    return [DefaultInfo(files = files, runfiles = ctx.runfiles(transitive_files = files))]

compiled_objects = rule(
    implementation = _compiled_objects_impl,
    doc = "Each NAME.o of a library and its deps, with NAME.o.arguments and its preprocessed NAME.o.text.",
    attrs = {"src": attr.label(mandatory = True, aspects = [_compiles])},
)
