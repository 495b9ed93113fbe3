"""Runs the notebooks, and fails on an error, a missing plot or a stored output."""

import argparse
import base64
import os
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat
from traitlets.config import Config

FOLDER = Path(__file__).parents[2] / "notebooks"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def execute(notebook, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as private:
        # Over TCP the kernel warns that it is unencrypted.
        sockets = Config(KernelManager={"transport": "ipc", "ip": f"{private}/kernel"})
        nbclient.execute(notebook, cwd=folder, timeout=600, config=sockets)


def run(path: Path) -> list[bytes]:
    """Returns the plots: one for each `plt.show()`."""
    notebook = nbformat.read(path, 4)
    cells = code_cells(notebook)
    first = nbformat.read(min(FOLDER.glob("*.ipynb")), 4)
    assert cells[0].source == code_cells(first)[0].source, f"{path.name} installs differently."
    assert not any(cell.outputs for cell in cells), f"Clear the outputs of {path.name}."
    execute(notebook, path.parent)
    plots = []
    for cell in cells:
        shown = [
            out.data["image/png"] for out in cell.outputs if "image/png" in out.get("data", ())
        ]
        assert len(shown) == cell.source.count("plt.show()"), f"{len(shown)} plots:\n{cell.source}"
        plots += map(base64.b64decode, shown)
    assert plots, f"{path.name} has no plot."
    return plots


def _clocks() -> tuple[float, float]:
    times = os.times()
    return time.perf_counter(), times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.external.notebooks", description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="save the plots there")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        start = _clocks()
        plots = run(path)
        wall, cpu = (after - before for before, after in zip(start, _clocks(), strict=True))
        print(f"{path.name}: {len(plots)} plots, {wall:.0f} s, {cpu:.0f} s of CPU", flush=True)
        if arguments.plots:
            arguments.plots.mkdir(parents=True, exist_ok=True)
            for number, plot in enumerate(plots, 1):
                (arguments.plots / f"{path.stem}-{number}.png").write_bytes(plot)


if __name__ == "__main__":
    main()
