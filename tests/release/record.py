"""Writes what `data/` lacks, with the release's code. A file that is there is never written again.

PYTHONPATH=/a/built/checkout/of/438861e python tests/release/record.py
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torchlopt

RELEASE = "438861e"


def main():
    checkout = Path(torchlopt.__file__).parents[1]
    version = subprocess.check_output(
        ["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=checkout, text=True
    )
    if not version.startswith(RELEASE) or "dirty" in version:
        sys.exit(f"torchlopt comes from {checkout}, at {version.strip()}. Set PYTHONPATH to a checkout of {RELEASE}.")
    # Only now, or torchlopt would come from this checkout too.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from tests.release import stored, writers

    stored.DATA.mkdir(exist_ok=True)
    for name, write in writers.ARCHIVES.items():
        if not (path := stored.DATA / f"{name}.zip").exists():
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder))
                _pack(Path(folder), path)
    if not (path := stored.DATA / "surface.json").exists():
        path.write_text(writers.surface_json(checkout / "conf"), "utf-8")


def _pack(folder, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            archive.write(file, file.relative_to(folder))


if __name__ == "__main__":
    main()
