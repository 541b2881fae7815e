import os
import random

import pytest
from hypothesis import settings
from support import SHARED, missing

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in a folder of its own, with an empty cache of measurements."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def text(tmp_path):
    """A small text file with something to learn in it."""
    choose = random.Random(0).choice
    lines = [
        f"{choose(['The', 'A', 'My'])} {choose(['cat', 'dog', 'quick fox'])} {choose(['sees', 'likes'])} {number}."
        for number in range(700)
    ]
    path = tmp_path / "text.txt"
    path.write_text("\n".join(lines) + "\n")
    return path


def shared(name):
    return SHARED / name if (SHARED / name).exists() else missing(f"{SHARED / name} is absent")


@pytest.fixture
def shakespeare():
    return shared("text/shakespeare.txt")


@pytest.fixture
def multi30k():
    return shared("multi30k")


@pytest.fixture(scope="session")
def gpt2_vocabulary():
    from paceline import UserError
    from paceline.core.hub import model_file

    try:
        return model_file("gpt2", "tokenizer.json")
    except UserError as error:
        return missing(str(error))
