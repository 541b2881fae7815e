"""What the folders that images lie in say of their splits and classes.

An image's folder is the list of names that lead to it from the source, through any archive. A class that an
archive states outright stands in place of the folders within it.
"""

import itertools
import re
from collections.abc import Sequence

Folder = Sequence[str]

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "valid")
_MOST_STRAYS = 3  # folders beside the splits, such as unlabeled/


def split_named(name: str) -> str | None:
    """ "train" for train, Train2017, cars_train and train-00001-of-00004.parquet."""
    return next((_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS), None)


def splits_of(folders: Sequence[Folder]) -> list[str] | None:
    """The split of each folder, or "" for a stray one. None without splits: a class may well be called "train"."""
    trimmed = _trimmed(folders)
    splits = [next(filter(None, map(split_named, folder)), "") for folder in trimmed]
    strays = {tuple(folder[:1]) for folder, split in zip(trimmed, splits, strict=True) if not split}
    return splits if "train" in splits and len(set(splits) - {""}) > 1 and len(strays) <= _MOST_STRAYS else None


def classes_of(folders: Sequence[Folder]) -> list[str]:
    """The names at the first level where these folders differ, once the archives' own names are left out."""
    names = {
        folder[0] for folder in _trimmed([[n for n in folder if not _is_archive(n)] for folder in folders]) if folder
    }
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name)) if len(names) > 1 else []


def labels_of(folders: Sequence[Folder], classes: Sequence[str]) -> list[int]:
    """Each folder's place among `classes`, or -1."""
    places = {name: place for place, name in enumerate(classes)}
    folders = [[name for name in folder if not _is_archive(name)] for folder in folders]
    levels = [set(names) & set(places) for names in itertools.zip_longest(*folders)]
    level = max(range(len(levels)), key=lambda depth: len(levels[depth]), default=0)  # others may share their names
    return [
        next((places[n] for n in (*folder[level : level + 1], *reversed(folder)) if n in places), -1)
        for folder in folders
    ]


def archive_name(file: str) -> str:
    """Shards of one split get one name. A slash, which no folder's name has, marks it as an archive's."""
    return f"/{split_named(file) or ''}"


def _is_archive(name: str) -> bool:
    return name.startswith("/")


def _trimmed(folders: Sequence[Folder]) -> list[Folder]:
    """Without the names that they all start with."""
    levels = zip(*folders, strict=False)
    common = next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), None)
    return [folder[min(map(len, folders)) if common is None else common :] for folder in folders]
