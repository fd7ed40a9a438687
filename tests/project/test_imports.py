"""Imports point one way, as the contracts in ``pyproject.toml`` say."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def lint(folder):
    code = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", code, "--no-cache"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_contracts_hold():
    done = lint(ROOT)
    assert done.returncode == 0, done.stdout


def test_an_upward_import_is_caught_even_if_lazy_and_only_for_types(tmp_path):
    shutil.copytree(ROOT / "shardplan", tmp_path / "shardplan")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "shardplan/cost/stray.py").write_text(
        "def f():\n    if TYPE_CHECKING:\n        from shardplan.plan import Plan\n"
    )
    done = lint(tmp_path)
    assert done.returncode != 0 and "shardplan.cost.stray" in done.stdout


def test_the_top_level_stays_small():
    assert sum(path.is_file() for path in (ROOT / "shardplan").iterdir()) <= 12
