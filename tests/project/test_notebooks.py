import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import AsyncKernelManager

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    """Each notebook asserts what its text says."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = AsyncKernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    kernel.kernel_spec.argv[0] = sys.executable
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, km=kernel, timeout=900).execute(cwd=tmp_path, cleanup_kc=True)
    assert any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        if "sp.sweep(" in cell.source and cell.cell_type == "code":
            assert any("\r[1/" in output.get("text", "") for output in cell.outputs)
