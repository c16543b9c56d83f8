"""Reading the classes of a `val/` without class folders, from any of the label files that ImageNet comes with."""

import io
import tarfile
from pathlib import Path

from launcher.errors import RequestError
from launcher.spec.class_file import MAX_BYTES

DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
LABEL_FILES = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt", "val.txt", "val_map.txt", DEVKIT)


def find_labels(source: Path) -> Path:
    """Return the file of validation labels in the folder `source`, by its usual names, or raise RequestError."""
    for name in (*LABEL_FILES, f"{DEVKIT.removesuffix('.tar.gz')}/data/{GROUND_TRUTH}"):
        if (file := source / name).is_file():
            return file
    raise RequestError(f"{source}: the val images are not in class folders. Give --labels, such as {LABEL_FILES[0]}.")


def read_labels(file: Path, names: list[str], classes: list[str] | None) -> dict[str, str]:
    """Return the class of each image in the sorted `names`, according to the label file.

    A line has an image's name and then its class, or only a class, in the order of `names`. A class is given by its
    name or its number. `classes` are those of the training set, if there is one.
    """
    text, class_by_number = _read_devkit(file) if file.name.endswith(".tar.gz") else _read_text_file(file)
    lines = [(number, line.replace(",", " ").split()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, words) for number, words in lines if words]
    by_stem = {Path(name).stem.casefold(): name for name in names}
    if lines and lines[0][1][0].strip('"').casefold() in ("imageid", "image", "file", "filename", "name"):
        del lines[0]
    labels_only = all(len(words) == 1 for _, words in lines)
    if labels_only and len(lines) != len(names):
        raise RequestError(f"{file} has {len(lines)} labels for {len(names)} images. It needs a line for each.")
    if not labels_only and classes:
        class_by_number = {str(number): name for number, name in enumerate(classes)}
    spellings = {name.casefold(): name for name in classes or ()}

    class_of: dict[str, str] = {}
    for position, (number, words) in enumerate(lines):
        if not labels_only and len(words) < 2:
            raise RequestError(f"{file}:{number}: {words[0]} has no class. Write the image's name, then its class.")
        name = names[position] if labels_only else by_stem.get(Path(words[0].strip('"')).stem.casefold())
        label = words[0 if labels_only else 1].strip('"')
        if name is None:
            continue  # The file may describe more images than the folder holds.
        if label.casefold() in spellings or (not classes and not label.isdecimal()):
            label = spellings.get(label.casefold(), label)
        elif label in class_by_number:
            label = class_by_number[label]
        elif label.isdecimal() and not class_by_number:
            raise RequestError(f"{file}:{number}: numbers alone do not say which class is meant. Give {DEVKIT}.")
        else:
            raise RequestError(f"{file}:{number}: {label} is not among the classes. Is this the right file?")
        if class_of.setdefault(name, label) != label:
            raise RequestError(f"{file}:{number}: {name} is {class_of[name]} on an earlier line. Keep one.")
    if missing := [name for name in names if name not in class_of]:
        raise RequestError(f"{file} has no line for {len(missing)} image(s), such as {missing[0]}. Add them.")
    return class_of


def _read_text_file(file: Path) -> tuple[str, dict[str, str]]:
    """Return a label file's text, and the class for each number, which only an unpacked devkit provides."""
    if file.stat().st_size > MAX_BYTES:
        raise RequestError(f"{file} is over {MAX_BYTES >> 20} MB. Is this the file of labels?")
    meta = file.with_name("meta.mat")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return text, _devkit_classes(meta.read_bytes()) if file.name == GROUND_TRUTH and meta.exists() else {}


def _read_devkit(file: Path) -> tuple[str, dict[str, str]]:
    """Return the text of the validation labels in ImageNet's devkit archive, and the class for each number."""
    try:
        with tarfile.open(file) as tar:
            members = (member for member in tar if Path(member.name).name in (GROUND_TRUTH, "meta.mat"))
            contents = {Path(info.name).name: reader.read() for info in members if (reader := tar.extractfile(info))}
        return contents[GROUND_TRUTH].decode(), _devkit_classes(contents["meta.mat"])
    except (tarfile.TarError, EOFError, KeyError):
        raise RequestError(f"{file} is not a complete {DEVKIT}. Download it again.") from None


def _devkit_classes(meta: bytes) -> dict[str, str]:
    """Return the WordNet ID for each class number, from the content of the devkit's `meta.mat`.

    The devkit numbers the classes in an order of its own, which is not that of their sorted names.
    """
    try:
        from scipy.io import loadmat
    except ImportError:
        raise RequestError("Reading ImageNet's devkit needs the extra `devkit`: pip install scipy.") from None
    synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
    return {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
