"""The wheels that Bazel built, and what a distribution requires."""

import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# By the name of the package's folder.
WHEELS = {path.parts[1]: path.absolute() for path in sorted(Path().glob("packages/*/wheel/*.whl"))}


def files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def distribution(wheel):
    (info,) = (x for x in zipfile.Path(wheel).iterdir() if x.name.endswith(".dist-info"))
    return metadata.PathDistribution(info)


def required(distribution, extras=()):
    """Its requirements on this machine."""
    return [
        each
        for each in map(Requirement, distribution.requires or ())
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras))
    ]


def outside_closure(requirements):
    """The names of all that they bring in, other than our wheels, as installed for this test."""
    ours = {distribution(wheel).name: distribution(wheel) for wheel in WHEELS.values()}
    waiting, seen = [*map(Requirement, requirements)], set()
    while waiting:
        each = waiting.pop()
        name = canonicalize_name(each.name)
        if (key := (name, frozenset(each.extras))) not in seen:
            seen.add(key)
            waiting += required(ours.get(name) or metadata.distribution(name), each.extras)
    return {name for name, _ in seen} - ours.keys()
