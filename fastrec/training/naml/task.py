"""NAML as a task for the trainer, and back from a run folder."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from fastrec.data.mind.batches import NEGATIVES, ClickBatch, Clicks
from fastrec.data.mind.split import BODY_LENGTH, HISTORY_LENGTH, TITLE_LENGTH, Split
from fastrec.data.mind.text import Lexicon
from fastrec.data.mind.vectors import WordVectors
from fastrec.models.naml import NAML, click_loss
from fastrec.training.naml.ranking import rank_candidates, ranking_metrics
from fastrec.training.naml.scoring import Scorer
from fastrec.training.run import Run, checksum, reading_json, write_json
from fastrec.training.runtime import Runtime

LEXICON_FILE = "lexicon.json"
MAX_SIZE = 16_384  # of every length and width


@dataclass(frozen=True)
class NamlOptions:
    """The paper's sizes, with the body cut to the length of MIND's abstracts."""

    dim: int = 300
    filters: int = 400
    window: int = 3
    hidden: int = 200
    category_dim: int = 100
    dropout: float = 0.2
    per_position_dropout: bool = False
    negatives: int = NEGATIVES
    title_length: int = TITLE_LENGTH
    body_length: int = BODY_LENGTH  # 0 leaves the body out
    history_length: int = HISTORY_LENGTH
    min_count: int = 1  # a word that is rarer in the training articles is unknown

    def __post_init__(self) -> None:
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        for name, value in asdict(self).items():
            least = 0 if name == "body_length" else 1
            if "dropout" not in name and not least <= value <= MAX_SIZE:
                raise ValueError(f"{name.replace('_', ' ')} must be from {least} to {MAX_SIZE:,}, not {value}")

    def build_model(self, lexicon: Lexicon) -> NAML:
        counts = lexicon.vocab_size, 1 + len(lexicon.categories), 1 + len(lexicon.subcategories)
        sizes = self.dim, self.filters, self.window, self.hidden, self.category_dim
        return NAML(*counts, *sizes, self.dropout, self.per_position_dropout)


class NamlTask:
    name = "naml"
    monitor: str | None = None  # MIND's dev split is what gets reported, so it must not also choose the weights

    def __init__(
        self,
        lexicon: Lexicon,
        train: Split,
        dev: Split | None = None,
        options: NamlOptions | None = None,
        vectors: WordVectors | None = None,
        synthetic: bool = False,
    ) -> None:
        self.lexicon, self.dev, self.options, self.vectors = lexicon, dev, options or NamlOptions(), vectors
        self.clicks = Clicks(train, self.options.negatives)
        self.samples = len(self.clicks)
        self.config = {
            "options": asdict(self.options),
            "synthetic": synthetic,
            "data_checksum": f"{_split_checksum(train):08x}",
            "vectors_checksum": f"{checksum(*vectors):08x}" if vectors else None,
        }

    def build_model(self) -> NAML:
        model = self.options.build_model(self.lexicon)
        if self.vectors:
            model.words.weight.detach()[self.vectors.ids] = torch.from_numpy(self.vectors.values)
        return model

    def write_assets(self, folder: Path) -> None:
        write_json(folder / LEXICON_FILE, vars(self.lexicon))

    def batch(self, samples: np.ndarray, seed: int) -> ClickBatch:
        return self.clicks.batch(samples, seed, deduplicate=not self.options.per_position_dropout)

    def loss(self, model: NAML, batch: ClickBatch) -> torch.Tensor:
        return click_loss(model, batch)

    def validate(self, model: NAML, runtime: Runtime) -> dict[str, float]:
        return evaluate_split(model, self.dev, runtime) if self.dev else {}


def evaluate_split(model: NAML, split: Split, runtime: Runtime) -> dict[str, float]:
    impressions = split.impressions
    if impressions.clicked is None:
        raise ValueError("evaluation needs labelled impressions")
    scores = Scorer(model, split.articles, runtime)(impressions.history, impressions.candidates)
    return ranking_metrics(rank_candidates(split, scores), impressions.clicked)


def load_model(run: Run, runtime: Runtime) -> tuple[NAML, Lexicon, NamlOptions]:
    """The run's model, on the device and in evaluation mode."""
    if run.model != NamlTask.name:
        raise ValueError(f"{run.path} holds a {run.model} model, not NAML")
    with reading_json(run.path / LEXICON_FILE) as words:
        lexicon = Lexicon(**words)
    options = run.stored("options", NamlOptions)
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
        model = options.build_model(lexicon)
    run.load_weights(model)
    return model.to(runtime.device).eval(), lexicon, options


def _split_checksum(split: Split) -> int:
    articles, impressions = split.articles, split.impressions
    packed = articles.title, articles.body, impressions.history, impressions.candidates
    arrays = [array for sequences in packed for array in (sequences.values, sequences.offsets)]
    return checksum(*arrays, articles.category, articles.subcategory, np.asarray(impressions.clicked))
