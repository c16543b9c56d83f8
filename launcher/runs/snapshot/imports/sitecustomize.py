"""Makes a rank's Python import from the run's snapshot whatever it would otherwise import from the user's checkout.

A package that is installed as editable leads to the checkout in one of three ways, and this file handles each: a folder
on sys.path, a table of paths in an import hook, or a symbolic link. Python loads the file at start-up because its
folder is on PYTHONPATH, so it also applies to subprocesses. The rank's Python may be older than the launcher's.
"""

import os
import sys
from importlib import machinery, util

CHECKOUT, SNAPSHOT = os.environ.get("LAUNCHER_CHECKOUT", ""), os.environ.get("LAUNCHER_SNAPSHOT", "")


def _in_snapshot(path: str) -> str:
    """Return the path of the snapshot's copy of `path`, or else `path`. A module's path may lack its `.py`."""
    real = os.path.realpath(path)
    if not (real + "/").startswith(CHECKOUT + "/"):
        return path
    copy = SNAPSHOT + real[len(CHECKOUT) :]
    # What the snapshot only links to, such as a virtual environment, keeps its path.
    is_copied = os.path.realpath(copy) != real and (os.path.exists(copy) or os.path.exists(copy + ".py"))
    return copy if is_copied else path


def _redirect_folders() -> None:
    """Replace the checkout's folders on sys.path with their copies."""
    folders = list(sys.path)
    # Python skips a line of a .pth file if its folder has been removed from the checkout since the snapshot was taken.
    for site in (folder for folder in sys.path if folder.endswith("-packages") and os.path.isdir(folder)):
        for name in (name for name in os.listdir(site) if name.endswith(".pth")):
            try:
                with open(os.path.join(site, name), errors="replace") as file:
                    lines = file.read().splitlines()
            except OSError:
                continue
            folders += [line for line in lines if line.startswith(CHECKOUT + "/") and not os.path.exists(line)]
    sys.path[:] = dict.fromkeys(_in_snapshot(folder) if os.path.isabs(folder) else folder for folder in folders)


def _redirected(value: object) -> object:
    """Return `value` with its paths redirected, if it is a path or a list of paths."""
    if isinstance(value, list):
        value[:] = [_redirected(item) for item in value]
    return _in_snapshot(value) if isinstance(value, str) and os.path.isabs(value) else value


def _redirect_tables() -> None:
    """Redirect the paths in the tables of the import hooks that editable installs have added."""
    for finder in sys.meta_path:
        module = getattr(finder, "__module__", "")
        if "editable" in module and module in sys.modules:
            for name, table in [*vars(sys.modules[module]).items(), *getattr(finder, "__dict__", {}).items()]:
                if isinstance(table, dict) and not name.startswith("__"):
                    table.update({key: _redirected(value) for key, value in table.items()})


class _SnapshotFinder:
    """Asks Python's other finders, and loads the snapshot's copy of a module that they find in the checkout."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN206
        # The modules of an installed package are where the package is, so checking them would only cost time.
        parent_is_in_checkout = any(
            str(folder).startswith(CHECKOUT) and "-packages/" not in str(folder) for folder in path or ()
        )
        has_ordinary_parent = getattr(sys.modules.get(name.rpartition(".")[0]), "__file__", None)
        if (has_ordinary_parent and not parent_is_in_checkout) or name.startswith("launcher."):
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :] if cls in sys.meta_path else []
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or type(spec.loader) is not machinery.SourceFileLoader:
            return spec
        origin = _in_snapshot(spec.origin)
        if origin == spec.origin:
            return spec
        redirected = util.spec_from_file_location(name, origin)
        # A folder of links can also hold subpackages that are kept elsewhere in the checkout.
        for folder in map(_in_snapshot, spec.submodule_search_locations or ()):
            if redirected and folder not in (redirected.submodule_search_locations or [folder]):
                redirected.submodule_search_locations.append(folder)
        return redirected


sys.path[:] = [folder for folder in sys.path if not folder.endswith("runs/snapshot/imports")]
if CHECKOUT and SNAPSHOT:
    _redirect_folders()
    _redirect_tables()
    sys.meta_path.insert(sys.meta_path.index(machinery.FrozenImporter) + 1, _SnapshotFinder)

# This file hides the next sitecustomize on the path, so that module is run here. `export` runs this file later, under
# another name, when that module has already run.
_spec = machinery.PathFinder.find_spec("sitecustomize") if __name__ == "sitecustomize" else None
if _spec and _spec.loader:
    _spec.loader.exec_module(util.module_from_spec(_spec))
