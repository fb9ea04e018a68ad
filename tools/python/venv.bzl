"""Programs and tests that run on the locked venv, with their deps on PYTHONPATH."""

load("@host_tools//:defs.bzl", "CXX")
load("@rules_python//python:py_info.bzl", "PyInfo")

_LAUNCHER = """\
#!/bin/sh
runfiles=${{TEST_SRCDIR:-$(realpath "$0").runfiles}}
export PYTHONPATH="{path}" PYTHONDONTWRITEBYTECODE=1
# Inductor compiles with the compiler that built the extensions.
export CXX="{cxx}"
# Under `bazel run`, relative paths mean what they mean in the user's shell.
[ -n "${{TEST_SRCDIR:-}}" ] || cd "${{BUILD_WORKING_DIRECTORY:-.}}"
exec "{python}" -P {main} "$@"
"""

def _venv_program_impl(ctx):
    if bool(ctx.file.main) == bool(ctx.attr.main_module):
        fail("give either main or main_module")
    root = "$runfiles/" + ctx.workspace_name
    imports = depset(transitive = [dep[PyInfo].imports for dep in ctx.attr.deps]).to_list()

    launcher = ctx.actions.declare_file(ctx.label.name + ".sh")
    script = _LAUNCHER.format(
        path = ":".join(["$runfiles/" + path for path in imports] + [root]),
        cxx = CXX,
        python = "$runfiles/" + ctx.file._python.short_path.removeprefix("../"),
        main = '"%s/%s"' % (root, ctx.file.main.short_path) if ctx.file.main else "-m " + ctx.attr.main_module,
    )
    ctx.actions.write(launcher, script, is_executable = True)

    runfiles = ctx.runfiles(
        ctx.files.main + ctx.files.data + ctx.files._python,
        transitive_files = depset(transitive = [dep[PyInfo].transitive_sources for dep in ctx.attr.deps]),
    ).merge_all([target[DefaultInfo].default_runfiles for target in ctx.attr.deps + ctx.attr.data])
    return [
        DefaultInfo(executable = launcher, runfiles = runfiles),
        RunEnvironmentInfo(
            environment = {
                name: ctx.expand_location(value, ctx.attr.data)
                for name, value in ctx.attr.env.items()
            },
            inherited_environment = getattr(ctx.attr, "env_inherit", []),
        ),
    ]

_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(providers = [PyInfo]),
    "env": attr.string_dict(doc = "Variables to set. Values may use $(rootpath) of data."),
    "main": attr.label(allow_single_file = [".py"], doc = "The script to run."),
    "main_module": attr.string(doc = "The module to run, as with `python -m`."),
    "_python": attr.label(default = "@venv//:python", allow_single_file = True),
}

venv_binary = rule(implementation = _venv_program_impl, attrs = _ATTRS, executable = True)

venv_test = rule(
    implementation = _venv_program_impl,
    attrs = _ATTRS | {"env_inherit": attr.string_list(doc = "Variables to take from the user.")},
    test = True,
)
