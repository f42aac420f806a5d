"""Makes the peers' environments, `.venv-pfl` and `.venv-flower`, at the repository's root.

    .venv/bin/python benchmarks/peers/install.py

Each one falls back on the packages of the environment that runs this, so all sides use one build of torch.
What a peer pins differently, such as Flower's Ray, goes into its own environment and comes first; pip
changes nothing outside it.
"""

import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINS = {"pfl": "pfl[pytorch]==0.6.0", "flower": "flwr[simulation]==1.42.0"}


def install(folder: Path, pin: str) -> None:
    python = folder / "bin" / "python"
    if not (python.exists() and (folder / "bin" / "pip").exists()):
        venv.create(folder, symlinks=True, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
    # The conflicts would be with the project's other packages, which no peer imports.
    quietly = ("--quiet", "--disable-pip-version-check", "--no-warn-conflicts")
    if subprocess.run([python, "-m", "pip", "install", *quietly, pin]).returncode:
        raise SystemExit(f"pip could not install {pin} in {folder}; its reason is above.")
    print(f"{folder} has {pin}")


if __name__ == "__main__":
    for name, pin in PINS.items():
        install(ROOT / f".venv-{name}", pin)
