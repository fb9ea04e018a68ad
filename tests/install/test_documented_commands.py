"""No command in the manual lets pip look for our names on an index, where they aren't ours."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in Path().glob("packages/*/pyproject.toml")
}
PAGES = [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]
COMMANDS = [x for page in PAGES for x in re.findall(r"pip3? install ([^`\n#]+)", page.read_text())]


def fetched_by_name(arguments):
    """Our distributions that `pip install ARGUMENTS` would ask an index for."""
    expanded = subprocess.check_output(["bash", "-fc", f"printf '%q ' {arguments}"], text=True)
    words = shlex.split(expanded)
    wanted = {re.match(r"[\w-]+", x)[0] for x in words if re.fullmatch(r"attnfuse[^/]*", x)}
    folders = [found[1] for x in words if (found := re.search(r"packages/(\w+|\*)", x))]
    given = [project for name, project in PROJECTS.items() if {name, "*"} & {*folders}]
    wanted |= {Requirement(text).name for project in given for text in project["dependencies"]}
    return {x for x in wanted if x.startswith("attnfuse")} - {project["name"] for project in given}


@pytest.mark.parametrize("arguments", sorted(set(COMMANDS)))
def test_a_command_installs_by_path(arguments):
    assert fetched_by_name(arguments) == set()


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("'attnfuse[plot]'", {"attnfuse"}),
        ("packages/cudnn", {"attnfuse-core"}),
        ("bazel-bin/packages/{core,inductor}/wheel/*.whl", {"attnfuse-ops"}),
        ("bazel-bin/packages/{core,ops,cpu}/wheel/*.whl", {"attnfuse-reference"}),
    ],
)
def test_a_bad_command_would_be_noticed(arguments, names):
    assert COMMANDS
    assert fetched_by_name(arguments) == names
