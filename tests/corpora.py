"""Small data sets of our own making, in the layouts that the recipes read."""

import json
import random
from pathlib import Path

import numpy as np

WORDS = {"the": "die", "cat": "Katze", "sees": "sieht", "a": "eine", "big": "große", "mouse": "Maus", "today": "heute"}
SENTENCES = ["the cat sleeps", "a dog runs home quickly"]


def sentence_pairs(count, seed):
    generator = random.Random(seed)
    sources = [generator.choices(list(WORDS), k=generator.randint(1, 7)) for _ in range(count)]
    return [(" ".join(words) + ".", " ".join(WORDS[word] for word in words) + ".") for words in sources]


def write_parallel(folder="pairs"):
    Path(folder).mkdir()
    for split, count in (("train", 600), ("val", 25)):
        for language, lines in zip(("en", "de"), zip(*sentence_pairs(count, split), strict=True), strict=True):
            Path(folder, f"{split}.{language}").write_text("\n".join(lines) + "\n")
    return folder


def clip_frames(generator, kind, width):
    """The first sentence's features are high, and the second's low."""
    return (generator.normal(size=(generator.integers(5, 20), width)) + 1 - 2 * kind).astype(np.float32)


def write_clip_table(folder="clips"):
    Path(folder).mkdir()
    generator = np.random.default_rng(0)
    for split, count in (("train", 24), ("valid", 7)):
        rows = ["text\tpose"]
        for number in range(count):
            np.save(Path(folder, f"{split}{number}.npy"), clip_frames(generator, number % 2, 6))
            rows.append(f"{SENTENCES[number % 2]}\t{split}{number}.npy")
        Path(folder, f"{split}.tsv").write_text("\n".join(rows) + "\n")
    return folder


def write_sign_llava(folder="llava"):
    """Two streams in two shards each. The training clip v1/v1-3 is missing from the stream pose."""
    import h5py

    generator = np.random.default_rng(0)
    for split, count in (("train", 6), ("dev", 2)):
        videos = {video: {"clip_order": [f"{video}-{i}" for i in range(count)]} for video in ("v0", "v1")}
        for entries in videos.values():
            for number, name in reversed(list(enumerate(entries["clip_order"]))):
                text = SENTENCES[number % 2]
                entries[name] = {"translation": text, "paraphrases": [text.upper()], "keywords": text.split()[1:3]}
        for stream, width in (("pose", 4), ("mae", 6)):
            Path(folder, stream).mkdir(parents=True, exist_ok=True)
            Path(folder, stream, f"metadata_{stream}.{split}.json").write_text(json.dumps({"v0": 0, "v1": 1}))
            for shard, (video, entries) in enumerate(videos.items()):
                with h5py.File(Path(folder, stream, f"{stream}.{split}.{shard}.h5"), "w") as file:
                    for number, name in enumerate(entries["clip_order"]):
                        if (stream, name) != ("pose", "v1-3"):
                            file[f"{video}/{name}"] = clip_frames(generator, number % 2, width).astype(np.float16)
        Path(folder, f"annotation.{split}.json").write_text(json.dumps(videos))
    return folder


def write_images(folder="images", each=20, size=(28, 24)):
    """A folder for each class, of noisy images in that colour."""
    from PIL import Image

    generator = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            pixels = generator.integers(0, 100, (size[1], size[0], 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(Path(folder, name, f"{number:03d}.png"))
    return folder


def write_text(path=Path("text.txt")):
    """A small text file with something to learn in it."""
    choose = random.Random(0).choice
    lines = [
        f"{choose(['The', 'A', 'My'])} {choose(['cat', 'dog', 'quick fox'])} {choose(['sees', 'likes'])} {number}."
        for number in range(700)
    ]
    path.write_text("\n".join(lines) + "\n")
    return path


def tiny_recipe(name):
    """A built-in recipe's name and flags; flags that add noise of its own; and an uneven micro-batch."""
    tasks = ["--task-weights", 2, 1, 1, 1, "--jitter=0.2", "--noise=0.1"]
    flags, noise, micro_batch = {
        "gpt": lambda: (["--data", write_text()], ["--dropout", 0.1], 5),
        "translate": lambda: (["--data", write_parallel(), "--source=en", "--target=de"], ["--dropout", 0.1], 80),
        "sign": lambda: (["--data", write_sign_llava(), *tasks], [], 3),
        "diffusion": lambda: (
            ["--data", write_images(), "--conditional", "--crop-room=2", "--timesteps=4"],
            ["--dropout", 0.1],
            3,
        ),
        "mae": lambda: (["--data", write_images()], [], 5),
    }[name]()
    return [name, "--preset", "tiny", *flags, "--steps", 10], noise, micro_batch
