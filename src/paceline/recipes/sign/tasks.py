"""What training asks about a clip. All draws come from `random`, which the engine seeds for each sample."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from paceline.data.clips.clip import Clip
from paceline.recipes.sign.config import SignConfig

_TRIES = 20  # for each keyword that a clip lacks


class Question(NamedTuple):
    text: str
    answer: str
    reversed: bool = False


def translation(config: SignConfig, context: str, answer: str) -> Question:
    return Question(f"Earlier in the video: {context}\n" * bool(context) + config.instruction, answer)


def draw_question(config: SignConfig, clip: Clip, context: str, keywords: Sequence[str]) -> Question:
    """One of the four tasks, by their weights. A clip whose keywords don't allow the task is translated instead."""
    (task,) = random.choices(("translate", "one word", "several words", "reversed"), config.task_weights)
    own = sorted(set(clip.annotation.get("keywords") or []))
    if task == "reversed":
        backwards = random.random() < 0.5
        return Question("Is this video played backwards? Answer yes or no.", _yes_or_no(backwards), backwards)
    if task == "one word" and own and (absent := _absent(clip, keywords, 1)):
        word = random.choice(own if random.random() < 0.5 else absent)
        return Question(f'Is "{word}" signed in this video? Answer yes or no.', _yes_or_no(word in own))
    if task == "several words" and own:
        count = random.randint(2, config.max_words)
        present = random.sample(own, random.randint(0, min(len(own), count // 2)))
        if len(words := sorted(present + _absent(clip, keywords, count - len(present)))) >= 2:
            text = f"Which of these are signed in this video: {', '.join(words)}? Answer yes or no for each."
            return Question(text, ", ".join(_yes_or_no(word in present) for word in words))
    paraphrases = clip.annotation.get("paraphrases") or [] if config.paraphrases else []
    return translation(config, context, random.choice([clip.translation, *paraphrases]))


def _absent(clip: Clip, keywords: Sequence[str], count: int) -> list[str]:
    """Up to `count` of the corpus's keywords that are neither the clip's own nor in its translation."""
    text = " ".join([clip.translation, *clip.annotation["keywords"]])
    candidates = random.sample(keywords, min(len(keywords), _TRIES * count))
    return [word for word in candidates if not re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE)][
        :count
    ]


def _yes_or_no(truth: bool) -> str:
    return "yes" if truth else "no"
