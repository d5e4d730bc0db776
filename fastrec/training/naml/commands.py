"""What `fastrec train naml`, `evaluate` and `predict` do."""

from dataclasses import replace
from pathlib import Path

from fastrec.data.mind.reader import BEHAVIORS_FILE, find_file, find_split, read_impressions, read_news
from fastrec.data.mind.split import Split
from fastrec.data.mind.synthetic import SyntheticMind, synthetic_mind
from fastrec.data.mind.text import Lexicon
from fastrec.data.mind.vectors import read_word_vectors
from fastrec.files import PathLike
from fastrec.progress import counted, say
from fastrec.training.naml.ranking import rank_candidates, write_predictions
from fastrec.training.naml.scoring import Scorer
from fastrec.training.naml.task import NamlOptions, NamlTask, evaluate_split, load_model
from fastrec.training.run import Run
from fastrec.training.runtime import Runtime
from fastrec.training.schedule import Settings
from fastrec.training.trainer import check_destination, train

DEFAULT_SETTINGS = Settings(epochs=2, batch_size=32, learning_rate=2e-4)
DEV_NAMES = ("dev", "valid", "validation")
SYNTHETIC_IMPRESSIONS = 2_000


def train_naml(
    data: PathLike | None,
    out: PathLike,
    settings: Settings = DEFAULT_SETTINGS,
    options: NamlOptions | None = None,
    *,
    word_vectors: PathLike | None = None,
    runtime: Runtime | None = None,
    resume: bool = False,
) -> Run:
    """Train on `data`/train and validate on `data`/dev. With `word_vectors`, their width replaces `options.dim`."""
    check_destination(out, NamlTask.name, resume)
    if word_vectors is not None and not Path(word_vectors).is_file():
        raise FileNotFoundError(f"{word_vectors} is not a file")
    options = options or NamlOptions()
    lexicon, training, dev = _synthetic(options) if data is None else _read_training_data(Path(data), options)
    vectors = None
    if word_vectors is not None:
        vectors = read_word_vectors(word_vectors, lexicon.words)
        options = replace(options, dim=vectors.values.shape[1])
        say(f"Found vectors of width {options.dim} for {len(vectors.ids):,} of {counted(len(lexicon.words), 'word')}")
    task = NamlTask(lexicon, training, dev, options, vectors, synthetic=data is None)
    say(
        f"{counted(len(training.articles), 'article')}, {counted(len(lexicon.words), 'word')}, "
        f"{counted(len(training.impressions), 'impression')}, {counted(task.samples, 'click')}"
    )
    if task.clicks.left_out:
        say(f"Left out {counted(task.clicks.left_out, 'click')} where every article shown was clicked")
    return train(task, out, settings, runtime, resume)


def evaluate(run: Run, data: PathLike | None = None, *, runtime: Runtime) -> dict[str, float]:
    model, lexicon, options = load_model(run, runtime)
    metrics = evaluate_split(model, _held_out(run, data, lexicon, options, labels=True), runtime)
    if not metrics["impressions"]:
        raise ValueError("no impression has both a clicked article and one that was not clicked")
    return metrics


def predict(run: Run, out: Path, data: PathLike | None = None, *, runtime: Runtime) -> None:
    if Path(out).suffix.lower() != ".txt":
        raise ValueError(f"the name of MIND's prediction file must end in .txt, unlike {out}")
    model, lexicon, options = load_model(run, runtime)
    split = _held_out(run, data, lexicon, options, labels=False)
    scores = Scorer(model, split.articles, runtime)(split.impressions.history, split.impressions.candidates)
    if runtime.rank == 0:
        write_predictions(out, split.impressions, rank_candidates(split, scores))


def _synthetic(options: NamlOptions) -> SyntheticMind:
    say("No --data given: using synthetic data with MIND's statistics")
    return synthetic_mind(
        SYNTHETIC_IMPRESSIONS,
        title_length=options.title_length,
        body_length=options.body_length,
        history_length=options.history_length,
    )


def _read_training_data(data: Path, options: NamlOptions) -> tuple[Lexicon, Split, Split | None]:
    folder, dev_folder = find_split(data, "train") or data, find_split(data, *DEV_NAMES)
    if folder == data and not find_file(data, BEHAVIORS_FILE):
        raise FileNotFoundError(f"{data} must hold train/ and dev/, each with news.tsv and {BEHAVIORS_FILE}")
    lexicon, articles = Lexicon.fit(read_news(folder), options.title_length, options.body_length, options.min_count)
    if options.min_count > 1 and not lexicon.words:
        raise ValueError(f"no word occurs {options.min_count:,} times in the training articles: lower --min-count")
    training = Split(articles, read_impressions(folder, articles.ids, options.history_length))
    if dev_folder is None:
        say(f"{data} has no dev/: training without validation")
        return lexicon, training, None
    return lexicon, training, _read_split(dev_folder, lexicon, options, labels=True)


def _held_out(run: Run, data: PathLike | None, lexicon: Lexicon, options: NamlOptions, labels: bool) -> Split:
    if data is None:
        if not run.config.get("synthetic"):
            raise ValueError(f"give --data, a folder with news.tsv and {BEHAVIORS_FILE}")
        return _synthetic(options).dev
    folder = Path(data)
    if not find_file(folder, BEHAVIORS_FILE) and (dev_folder := find_split(folder, *DEV_NAMES)):
        say(f"Using {dev_folder}")
        folder = dev_folder
    return _read_split(folder, lexicon, options, labels)


def _read_split(folder: Path, lexicon: Lexicon, options: NamlOptions, labels: bool) -> Split:
    articles = lexicon.encode(read_news(folder))
    return Split(articles, read_impressions(folder, articles.ids, options.history_length, labels))
