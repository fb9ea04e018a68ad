"""The manual's code runs, its links lead somewhere, and its generated parts are current."""

import re
from pathlib import Path

import pytest
import torch

import attnfuse
from tools.manual import api_reference, draw_masks, support_matrix

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@each([page for page in PAGES if PYTHON.search(page.read_text())])
def test_code_runs_in_order(page, tmp_path, monkeypatch, request):
    request.addfinalizer(attnfuse.deactivate)
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    torch.compiler.reset()
    text, names = page.read_text(), {"__name__": __name__}
    for block in PYTHON.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks point right
        exec(compile(lines_before + block[1], page, "exec"), names)


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_within_the_manual_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\(([\w./-]*\.(?:md|png|svg))?(?:#([\w-]+))?\)", page.read_text()
    ):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    names = [str(page.relative_to(index.parent)) for page in PAGES[1:] if page != index]
    assert [name for name in names if f"]({name})" not in index.read_text()] == []


def test_the_reference_is_current():
    assert (ROOT / "docs/reference/api.md").read_text() == api_reference.page()


def test_a_docstring_becomes_markdown():
    docstring = """Gives h * d, or `h * d`.

    Args:
        q, k: One line,
            and more: of it.
        **rest: Others.

    Returns:
        Nothing.
    """
    assert [*api_reference.markdown(docstring)] == [
        r"Gives h \* d, or `h * d`.",
        "**Arguments**",
        "- `q`, `k`: One line, and more: of it.\n- `**rest`: Others.",
        "**Returns:** Nothing.",
    ]


def test_the_support_matrix_is_current():
    assert (ROOT / "docs/support.md").read_text() == support_matrix.page()


def test_the_masks_are_drawn_from_real_weights(tmp_path):
    seen = draw_masks.weights(7, {"causal": True}).isfinite()
    assert torch.equal(seen, torch.ones(7, 12, dtype=torch.bool).tril(5))
    draw_masks.draw(tmp_path / "masks.png")
    assert (tmp_path / "masks.png").read_bytes().startswith(b"\x89PNG")
