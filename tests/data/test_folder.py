import pytest
from torchvision.datasets import ImageFolder

from launcher import RequestError
from launcher.data.folder import class_folders, list_classes


def listing(folder, classes):
    source = list_classes(folder, classes, "classes.txt", print)
    return [(source.name(index), label) for index, label in enumerate(source.labels.tolist())]


def test_the_list_is_torchvisions_whatever_strays_there_are(photos):
    train = photos / "train"
    expected = ImageFolder(train).samples
    for stray in (
        ".DS_Store",
        "ant/._0.JPEG",
        "ant/Thumbs.db",
        ".ipynb_checkpoints/0.jpg",
        "__MACOSX/ant/0.jpg",
        "a.txt",
    ):
        (train / stray).parent.mkdir(parents=True, exist_ok=True)
        (train / stray).touch()
    assert listing(train, class_folders(train)) == expected


def test_a_class_file_gives_the_labels_and_may_list_more(photos):
    samples = listing(photos / "val", ["dog", "CAT", "ant emmet, pismire", "bee"])
    assert [label for _, label in samples] == [2, 2, 2, 3, 3, 3, 1, 1, 1]


def test_a_folder_that_is_no_class_is_refused_by_name(photos):
    with pytest.raises(RequestError, match=r"val/bee is not among the 2 classes of classes\.txt"):
        listing(photos / "val", ["ant", "cat"])


def test_a_link_to_a_parent_is_refused(photos):
    (photos / "val/ant/again").symlink_to(".")
    with pytest.raises(RequestError, match="link to its parent"):
        listing(photos / "val", ["ant", "bee", "cat"])
