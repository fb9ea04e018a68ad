"""MkDocs builds the manual, and would refuse a broken link, anchor or table of contents."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def build(root, site):
    command = ["-m", "mkdocs", "build", "--config-file", root / "mkdocs.yml", "--site-dir", site]
    return subprocess.run([sys.executable, *command], capture_output=True, text=True)


def test_the_manual_builds(tmp_path):
    result = build(ROOT, tmp_path)
    assert result.returncode == 0, result.stderr
    assert 'id="kvcache"' in (tmp_path / "reference/api.html").read_text()
    assert "README (<code>README.md</code>)" in (tmp_path / "index.html").read_text()


def test_faults_fail_the_build(tmp_path):
    copy = tmp_path / "copy"
    for file in [ROOT / "mkdocs.yml", *ROOT.glob("tools/manual/*.py"), *ROOT.glob("docs/**/*.*")]:
        target = copy / file.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    (copy / "docs/reference/unlisted.md").write_text("[a](../no_page.md) [b](api.md#no-anchor)\n")

    result = build(copy, tmp_path / "site")
    assert result.returncode != 0
    warnings = [line for line in result.stderr.splitlines() if line.startswith("WARNING")]
    for fault in ("no_page.md", "#no-anchor", '"nav"'):
        assert any(fault in line for line in warnings), result.stderr
