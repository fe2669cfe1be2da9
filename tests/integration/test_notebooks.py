import pytest

from tests.conftest import ROOT, environment

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")


def kinds(notebook):
    return {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_runs_and_shows_a_table_and_a_figure(file, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    notebook = nbformat.read(file, as_version=4)
    assert {"text/html", "image/png"} <= kinds(notebook), "commit it with its outputs"
    assert {"text/html", "image/png"} <= kinds(nbclient.execute(notebook, cwd=tmp_path))
