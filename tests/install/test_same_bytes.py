"""A second build gives the same wheels.

It compiles one object of each extension again, or all of them under --config=exhaustive.
"""

from pathlib import Path

import pytest

from tests.install.wheels import WHEELS, files


@pytest.mark.parametrize("package", WHEELS)
def test_a_second_build_gives_the_same_bytes(package):
    first = WHEELS[package]
    second = Path("tests/install/second_wheels/packages", package, "wheel", first.name)
    assert not first.samefile(second)
    again = files(second)
    assert [name for name, content in files(first).items() if content != again[name]] == []
    assert first.read_bytes() == second.read_bytes()
