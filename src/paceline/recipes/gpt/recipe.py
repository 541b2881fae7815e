"""The `gpt` recipe: next-token prediction on raw or prepared text."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.files import write_json
from paceline.core.recipe import Recipe
from paceline.data.sources import Missing
from paceline.data.text.corpus import PADDING, Corpus, Windows, is_prepared
from paceline.data.text.decode import read_text
from paceline.data.text.options import TextOptions
from paceline.data.text.prepare import Changed, prepare_text
from paceline.data.text.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, named_tokenizer
from paceline.recipes.gpt.config import GptConfig, GptSampling
from paceline.recipes.gpt.generate import generate
from paceline.recipes.gpt.gpt2 import Gpt2
from paceline.recipes.gpt.huggingface import export_gpt2, load_gpt2
from paceline.recipes.gpt.layers import LanguageModel
from paceline.recipes.gpt.modern import ModernGpt


class Gpt(Recipe):
    config: GptConfig = GptConfig()
    unit = "tokens"

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The run has its own copy, so that it can sample and export without its data."""
        return load_tokenizer(self.assets)

    def prepare_data(self, *, new_run: bool) -> None:
        config = self.config
        if config.data is None:
            raise UserError("gpt needs text. Give --data a file, a folder or a quoted glob, raw or prepared.")
        if new_run and config.init_from and not has_tokenizer(self.assets) and config.tokenizer not in ("chars", "bpe"):
            named_tokenizer(config.tokenizer).save(self.assets)  # a pretrained model's, which the data must match
        if not is_prepared(Path(config.data)):
            self._prepare_raw(config.data, new_run)
        if not has_tokenizer(self.assets):
            tokenizer = load_tokenizer(self._corpus_folder())
            tokenizer.save(self.assets)
            if is_prepared(Path(config.data)) and tokenizer.name != config.tokenizer:
                say(f"Note: the data was prepared with the tokeniser {tokenizer.name}, so the run uses that one.")

    def _prepare_raw(self, data: str, new_run: bool) -> None:
        tokenizer = self.tokenizer if has_tokenizer(self.assets) else None
        try:
            prepare_text([data], self.data_cache, TextOptions.of(self.config), tokenizer=tokenizer, overwrite=new_run)
        except Changed as change:
            raise UserError(
                f"The data has changed since this run began: {change.difference}. Restore it, or start a new run"
                " from these weights with --init-from and another --out."
            ) from None
        except Missing:
            if new_run or not is_prepared(self.data_cache):
                raise
            say(f"{data} is gone, so the run goes on with the tokens that it made of it.")

    def _corpus_folder(self) -> Path:
        given = Path(self.config.data or "")
        if not is_prepared(given) and not is_prepared(self.data_cache):
            raise UserError(f"The run's data is no longer at {given}. Say where it is with --data.")
        return given if is_prepared(given) else self.data_cache

    def data(self, split: str) -> Windows:
        corpus = Corpus(self._corpus_folder())
        if not corpus.suits(self.tokenizer):
            raise UserError(
                f"The data in {corpus.folder} was prepared with another tokeniser than this model's. Give the raw text"
                " as --data, or prepare it with --tokenizer set to the run's assets folder or the pretrained model."
            )
        windows = corpus.windows(split, self.config.context)
        if split == "valid" and windows.stop - windows.start == 1:
            say("Note: the validation split has 1 token and needs 2, so there is none. Raise --valid-share.")
        return windows

    def eval_data(self) -> list[Any]:
        self.prepare_data(new_run=True)
        return [self.data("all")]

    def model(self) -> LanguageModel:
        rows = self.config.embedding_rows or self.tokenizer.size
        if rows < self.tokenizer.size:
            raise UserError(
                f"The tokeniser has {self.tokenizer.size:,} ids and the model only {rows:,}."
                " Use the model's own tokeniser, or raise --embedding-rows."
            )
        return (Gpt2 if self.config.block == "gpt2" else ModernGpt)(self.config, rows)

    def loss(self, model: LanguageModel, batch: tuple[Tensor, Tensor]) -> Tensor:
        return model(*batch)

    def count(self, batch: tuple[Tensor, Tensor]) -> int:
        return int((batch[1].numpy() != PADDING).sum())

    def optimizer(self, model: LanguageModel) -> list[dict[str, Any]] | None:
        if isinstance(model, ModernGpt):
            return model.parameter_groups(self.config.lr, muon=self.config.optimizer == "muon")
        return None

    def blocks(self, model: LanguageModel) -> list[nn.Module]:
        return [*model.layers(), model.criterion]

    def load_pretrained(self, model: LanguageModel, source: str) -> None:
        if not isinstance(model, Gpt2):
            raise UserError(f"{source} has GPT-2's block. Leave out --block {self.config.block}.")
        load_gpt2(model, source)

    def sample(self, model: LanguageModel, options: GptSampling) -> Iterator[str]:
        tokenizer = self.tokenizer
        prompt = read_text(Path(options.input)) if options.input else options.prompt or ""
        if unknown := tokenizer.unknown(prompt):
            raise UserError(f"The model has never seen {', '.join(map(repr, unknown))}. Leave that out of the prompt.")
        ids = tokenizer.encode(prompt).tolist() or tokenizer.separator.tolist() or [0]
        for index in range(options.count):
            yield "\n---\n\n" * bool(index) + prompt
            drawn = generate(model, ids, tokenizer.size, options)
            yield from tokenizer.stream(itertools.takewhile(lambda token: token != tokenizer.end_id, drawn), ids)
            yield "\n"

    def export(self, model: LanguageModel, folder: Path) -> None:
        self.tokenizer.save(folder)
        if isinstance(model, Gpt2):
            export_gpt2(model, self.config, self.tokenizer.end_id, folder)
        else:
            shape = {name: getattr(self.config, name) for name in ("block", "layers", "heads", "width", "context")}
            write_json(folder / "config.json", {"format": 1, **shape, "vocab_size": model.lm_head.out_features})
