import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("driving", "testbed", "chaos")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("SAMPLE_DATA"):
        pytest.skip("needs real samples: set SAMPLE_DATA (CONTRIBUTING.md says what it holds)")
    return Path(os.environ["SAMPLE_DATA"])


@pytest.fixture
def photos(tmp_path):
    """An ImageNet-like folder: three classes, with eight training and three validation images each."""
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 3)):
        for label, name in enumerate(("ant", "bee", "cat")):
            folder = tmp_path / "photos" / split / name
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 100, (40 + number, 50, 3), np.uint8)
                pixels[..., label] += 150
                Image.fromarray(pixels).save(folder / f"{number}.JPEG")
    return tmp_path / "photos"
