import nbformat
import pytest
from nbclient import NotebookClient

from tests.doc_pages import ROOT


@pytest.mark.slow
def test_the_notebook_runs_and_shows_its_tables_and_figures(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output
    ]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert all(text in pages for text in ("Test accuracy", "drift", "α = 10", "Difference from fedavg"))
    assert sum("image/png" in data for data in shown) == 2
    assert (tmp_path / "accuracy.pdf").read_bytes().startswith(b"%PDF")
