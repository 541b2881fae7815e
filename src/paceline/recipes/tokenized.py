"""What the recipes that read tokens share: `--data` may be raw or prepared, and the run keeps the tokeniser."""

import functools
from pathlib import Path

from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.recipe import Recipe
from paceline.data.prepared import Changed, is_prepared
from paceline.data.sources import Missing
from paceline.data.text.tokenizer import Tokenizer, has_tokenizer, load_tokenizer


class TokenizedRecipe(Recipe):
    unit = "tokens"

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The run has its own copy, so that it can sample and export without its data."""
        return load_tokenizer(self.assets)

    def prepare_raw(self, data: str, tokenizer: Tokenizer | None, *, overwrite: bool) -> None:
        """Prepare `data` into `self.data_cache`: with this tokeniser, or else with the one that the flags name."""
        raise NotImplementedError

    def prepare_data(self, *, new_run: bool) -> None:
        if (data := self.config.data) is None:
            raise UserError(f"{type(self).__name__.lower()} needs text. Give --data its path, raw or prepared.")
        if not is_prepared(Path(data)):
            try:
                self.prepare_raw(data, self.tokenizer if has_tokenizer(self.assets) else None, overwrite=new_run)
            except Changed as change:
                raise UserError(
                    f"The data has changed since this run began: {change.difference}. Restore it, or start a new run"
                    " from these weights with --init-from and another --out."
                ) from None
            except Missing:
                if new_run or not is_prepared(self.data_cache):
                    raise
                say(f"{data} is gone, so the run goes on with the tokens that it made of it.")
        if not has_tokenizer(self.assets):
            load_tokenizer(self._folder()).save(self.assets)

    def prepared_folder(self) -> Path:
        """Where the tokens are, once they are seen to mean what the model takes them to."""
        folder = self._folder()
        theirs = load_tokenizer(folder)
        if theirs.digest() != self.tokenizer.digest() and theirs.vocabulary() != self.tokenizer.vocabulary():
            raise UserError(
                f"The data in {folder} was prepared with another tokeniser than this model's. Give the raw text as"
                " --data, or prepare it with --tokenizer set to the run's assets folder or the pretrained model."
            )
        return folder

    def _folder(self) -> Path:
        given = Path(self.config.data or "")
        if not is_prepared(given) and not is_prepared(self.data_cache):
            raise UserError(f"The run's data is no longer at {given}. Say where it is with --data.")
        return given if is_prepared(given) else self.data_cache
