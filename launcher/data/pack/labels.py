"""The classes of a flat `val/`, from any of the label files that go round with ImageNet."""

import io
import tarfile
from pathlib import Path

from launcher.errors import RequestError
from launcher.spec.class_file import MAX_BYTES

DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
USUAL = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt", "val.txt", "val_map.txt", DEVKIT)


def find_labels(source: Path) -> Path:
    for file in (*(source / name for name in USUAL), source / DEVKIT.removesuffix(".tar.gz") / "data" / GROUND_TRUTH):
        if file.is_file():
            return file
    raise RequestError(f"The val images of {source} are in no class folders. Give --labels, such as {USUAL[0]}.")


def read_labels(file: Path, names: list[str], classes: list[str] | None) -> dict[str, str]:
    """The class of each of the sorted `names`. `classes` are the training set's."""
    text, numbered = _devkit(file) if file.name.endswith(".tar.gz") else _text(file)
    lines = [(number, line.replace(",", " ").split()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, words) for number, words in lines if words]
    by_stem = {Path(name).stem.casefold(): name for name in names}
    if lines and lines[0][1][0].strip('"').casefold() in ("imageid", "image", "file", "filename", "name"):
        del lines[0]
    unnamed = all(len(words) == 1 for _, words in lines)
    if unnamed and len(lines) != len(names):
        raise RequestError(f"{file} has {len(lines)} labels for {len(names)} images. It needs a line for each.")
    if not unnamed and classes:
        numbered = {str(number): name for number, name in enumerate(classes)}
    spelled = {name.casefold(): name for name in classes or ()}

    class_of: dict[str, str] = {}
    for place, (number, words) in enumerate(lines):
        if not unnamed and len(words) < 2:
            raise RequestError(f"{file}:{number}: {words[0]} has no class. Write the image's name, then its class.")
        name = names[place] if unnamed else by_stem.get(Path(words[0].strip('"')).stem.casefold())
        label = words[0 if unnamed else 1].strip('"')
        if name is None:
            continue  # the folder is a part of what the file describes
        if label.casefold() in spelled or (not classes and not label.isdecimal()):
            label = spelled.get(label.casefold(), label)
        elif label in numbered:
            label = numbered[label]
        elif label.isdecimal() and not numbered:
            raise RequestError(f"{file}:{number}: numbers alone do not say which class is meant. Give {DEVKIT}.")
        else:
            raise RequestError(f"{file}:{number}: {label} is not among the classes. Is this the right file?")
        if class_of.setdefault(name, label) != label:
            raise RequestError(f"{file}:{number}: {name} is {class_of[name]} on an earlier line. Keep one.")
    if missing := [name for name in names if name not in class_of]:
        raise RequestError(f"{file} has no line for {len(missing)} image(s), such as {missing[0]}. Add them.")
    return class_of


def _text(file: Path) -> tuple[str, dict[str, str]]:
    if file.stat().st_size > MAX_BYTES:
        raise RequestError(f"{file} is over {MAX_BYTES >> 20} MB. Is this the file of labels?")
    meta = file.with_name("meta.mat")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return text, _ids(meta.read_bytes()) if file.name == GROUND_TRUTH and meta.exists() else {}


def _devkit(file: Path) -> tuple[str, dict[str, str]]:
    try:
        with tarfile.open(file) as tar:
            wanted = (member for member in tar if Path(member.name).name in (GROUND_TRUTH, "meta.mat"))
            held = {Path(member.name).name: inner.read() for member in wanted if (inner := tar.extractfile(member))}
        return held[GROUND_TRUTH].decode(), _ids(held["meta.mat"])
    except (tarfile.TarError, EOFError, KeyError):
        raise RequestError(f"{file} is not the whole {DEVKIT}. Fetch it again.") from None


def _ids(meta: bytes) -> dict[str, str]:
    """The devkit numbers the classes in an order of its own, which is not that of their names."""
    try:
        from scipy.io import loadmat
    except ImportError:
        raise RequestError("Reading ImageNet's devkit needs the extra `devkit`: pip install scipy.") from None
    synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
    return {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
