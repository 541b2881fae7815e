"""The `translate` recipe."""

import dataclasses
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.core.console import say
from paceline.core.errors import UserError, require
from paceline.core.files import read_record, write_json
from paceline.core.values import part_of
from paceline.data.budget import BudgetSweep, Packing
from paceline.data.parallel.options import ParallelOptions
from paceline.data.parallel.pairs import PairBatch, Pairs, decode_sentence, encode_sentences, padded
from paceline.data.parallel.prepare import prepare_parallel
from paceline.data.prepared import finished_manifest, is_prepared
from paceline.data.text.lines import read_lines
from paceline.data.text.tokenizer import Tokenizer
from paceline.data.text.tokens import PADDING
from paceline.recipes.tokenized import TokenizedRecipe
from paceline.recipes.translate.config import TranslateConfig, TranslateSampling
from paceline.recipes.translate.model import Transformer
from paceline.recipes.translate.search import beam_search, length_limits

_LINES_AT_ONCE = 4096  # sorted by length together
_SEARCH_TOKENS = 8192  # source tokens in one search, times the beam
_LONGEST_INPUT = 1024
_LANGUAGES = "languages.json"
_SHAPE = ("width", "ffn", "heads", "encoder_layers", "decoder_layers", "norm", "share_embeddings")


class Translate(TokenizedRecipe):
    config: TranslateConfig = TranslateConfig()

    def prepare_data(self, *, new_run: bool) -> None:
        require("sacrebleu", "Scoring translations")  # now, and not at the first validation
        super().prepare_data(new_run=new_run)
        if new_run:  # prepared data knows its languages, even where the flags don't
            options = finished_manifest(self.prepared_folder(), "parallel")["options"]
            write_json(
                self.assets / _LANGUAGES, {"format": 1, "source": options["source"], "target": options["target"]}
            )
        if self.config.target_bleu is not None:
            if not self.data("valid"):
                raise UserError("--target-bleu needs validation pairs, and the data has none. Add val files.")
            say("Note: --target-bleu is checked at each validation. Set how often with --eval-every.")

    def _options(self) -> ParallelOptions:
        options, file = part_of(self.config, ParallelOptions), self.assets / _LANGUAGES
        if options.source or options.target or not file.exists():
            return options
        stored = read_record(file, 1)
        return dataclasses.replace(options, source=stored["source"], target=stored["target"])

    def prepare_raw(self, data: str, tokenizer: Tokenizer | None, *, overwrite: bool) -> None:
        prepare_parallel([data], self.data_cache, self._options(), tokenizer=tokenizer, overwrite=overwrite)

    def data(self, split: str) -> Pairs:
        folder, ours = self.prepared_folder(), self._options()
        theirs = finished_manifest(folder, "parallel")["options"]
        for side, language in (("source", ours.source), ("target", ours.target)):
            if language and theirs[side] and language.lower() != theirs[side].lower():
                raise UserError(
                    f"{folder} was prepared from {theirs['source']} to {theirs['target']}, but the run's {side} is"
                    f" {language}. Prepare the data in the run's direction."
                )
        return Pairs(folder, split)

    def eval_data(self) -> list[Any]:
        if not is_prepared(Path(data := self.config.data or "")):
            prepare_parallel([data], self.data_cache, self._options(), tokenizer=self.tokenizer, test_only=True)
        return [self.data("train"), self.data("valid")]

    def lengths(self, dataset: Pairs) -> Any:
        return dataset.lengths

    def model(self) -> Transformer:
        assert self.tokenizer.end_id is not None
        return Transformer(self.config, self.tokenizer.size, self.tokenizer.end_id)

    def loss(self, model: Transformer, batch: PairBatch) -> Tensor:
        smoothing = self.config.label_smoothing if model.training else 0.0
        return F.cross_entropy(model(*batch).flatten(0, 1), batch.target.flatten(), label_smoothing=smoothing)

    def count(self, batch: PairBatch) -> int:
        return int((batch.target.numpy() != PADDING).sum())

    def optimizer(self, model: Transformer) -> list[dict[str, Any]]:
        return model.parameter_groups(muon=self.config.optimizer == "muon")

    def blocks(self, model: Transformer) -> list[nn.Module]:
        return [*model.encoder, *model.decoder]

    def predict(self, model: Transformer, batch: PairBatch) -> list[tuple[str, str]]:
        hypotheses = self._translate(model, batch.source, self.config.beam, self.config.length_penalty)
        references = [decode_sentence(self.tokenizer, ids) for ids in batch.target.tolist()]
        return list(zip(hypotheses, references, strict=True))

    def score(self, predictions: list[tuple[str, str]]) -> dict[str, float]:
        hypotheses, references = zip(*predictions, strict=True)
        return {"bleu": require("sacrebleu", "Scoring translations").corpus_bleu(hypotheses, [references]).score}

    def done(self, scores: dict[str, Any]) -> bool:
        return self.config.target_bleu is not None and scores["bleu"] >= self.config.target_bleu

    def sample(self, model: Transformer, options: TranslateSampling) -> Iterator[str]:
        beam = options.beam or self.config.beam
        penalty = self.config.length_penalty if options.length_penalty is None else options.length_penalty
        lines = read_lines(Path(options.input)) if options.input else iter((options.prompt or "").split("\n"))
        while chunk := [line.strip() for line in itertools.islice(lines, _LINES_AT_ONCE)]:
            sentences = encode_sentences(self.tokenizer, chunk)
            if cut := sum(len(ids) > _LONGEST_INPUT for ids in sentences):
                say(f"Note: lines translated only up to their first {_LONGEST_INPUT} tokens: {cut}.")
                sentences = [ids[:-1][: _LONGEST_INPUT - 1] + ids[-1:] for ids in sentences]
            translations: dict[int, str] = {}
            for indices, _ in BudgetSweep(Packing(list(map(len, sentences)), max(1, _SEARCH_TOKENS // beam)), seed=0):
                source = torch.from_numpy(padded([sentences[index] for index in indices])).to(model.output.device)
                translations.update(zip(indices.tolist(), self._translate(model, source, beam, penalty), strict=True))
            yield "".join(f"{translations[index]}\n" for index in range(len(chunk)))

    def _translate(self, model: Transformer, source: Tensor, beam: int, penalty: float) -> list[str]:
        limits = torch.where(source[:, 0] == model.end, 1, length_limits(source))  # an empty line stays empty
        return [decode_sentence(self.tokenizer, ids) for ids in beam_search(model, source, limits, beam, penalty)]

    def export(self, model: Transformer, folder: Path) -> None:
        shutil.copytree(self.assets, folder, dirs_exist_ok=True)
        shape = {name: getattr(self.config, name) for name in _SHAPE}
        write_json(folder / "config.json", {"format": 1, **shape, "vocab_size": self.tokenizer.size})
