"""Creates `format-1.tar.xz`: a synthetic dataset, and the experiments that mdjax 0.1 ran on it.

It uses that release's test fixtures, so run it from a checkout of c57c827:

    PYTHONPATH=. python PATH/TO/create_format_1.py PATH/TO/format-1.tar.xz
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mdjax
from tests.experiment import conftest


def main(archive_path):
    with tempfile.TemporaryDirectory() as directory:
        root = conftest.root.__wrapped__(SimpleNamespace(mktemp=lambda _: Path(directory)))
        options = {"config": conftest.CONFIG, "splits": root / "splits.csv", "extensions": conftest.EXTENSIONS}
        for name in ("committees", "leak"):
            mdjax.experiment(name, root / "drawn", root / name, store=root / "store", **options)
            shutil.rmtree(root / name / "work")
        with tarfile.open(archive_path, "w:xz") as archive:
            for name in ("drawn", "splits.csv", "committees", "leak"):
                archive.add(root / name, name, filter=_filter_member)


def _filter_member(member):
    is_figure = Path(member.name).match("figure?.png")
    return None if is_figure else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    main(sys.argv[1])
