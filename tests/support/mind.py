"""Small MIND data for tests, and the official scorer's definitions written out plainly."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fastrec.data.mind import synthetic_mind

SMALL_MODEL = ("--dim", 12, "--filters", 17, "--hidden", 9, "--lr", 0.02, "--device", "cpu")


def real_sample():
    if not os.environ.get("FASTREC_MIND_SAMPLE"):
        pytest.skip("FASTREC_MIND_SAMPLE does not name a folder of real MIND data")
    return Path(os.environ["FASTREC_MIND_SAMPLE"])


def small_mind():
    return synthetic_mind(120, articles=180, words=150, title_length=6, body_length=9, history_length=8)


def write_split(folder, lexicon, split, labels=True):
    articles, impressions = split.articles, split.impressions
    words, ids = np.array(["", "", *lexicon.words], object), np.array(articles.ids, object)
    folder.mkdir(parents=True)
    with (folder / "news.tsv").open("w") as file:
        for row, name in enumerate(ids):
            topics = (
                lexicon.categories[articles.category[row] - 1],
                lexicon.subcategories[articles.subcategory[row] - 1],
            )
            texts = " ".join(words[articles.title[row]]), " ".join(words[articles.body[row]])
            print(name, *topics, *texts, "", "[]", "[]", sep="\t", file=file)
    shown = impressions.candidates
    spellings = np.stack([ids + "-0", ids + "-1"] if labels else [ids, ids])
    with (folder / "behaviors.tsv").open("w") as file:
        for row, name in enumerate(impressions.ids):
            clicked = impressions.clicked[shown.offsets[row] : shown.offsets[row + 1]].astype(int)
            lists = " ".join(ids[impressions.history[row]]), " ".join(spellings[clicked, shown[row]])
            print(name, f"U{row}", "11/9/2019 9:05:58 AM", *lists, sep="\t", file=file)
    return folder


def write_mind(folder):
    lexicon, train, dev = small_mind()
    write_split(folder / "train", lexicon, train)
    write_split(folder / "dev", lexicon, dev)
    write_split(folder / "test", lexicon, dev, labels=False)
    return folder


def read_predictions(path):
    return {name: json.loads(ranks) for name, ranks in (line.split(" ") for line in path.read_text().splitlines())}


def official_metrics(all_labels, all_ranks):
    def dcg(labels):
        return sum(label / np.log2(place + 2) for place, label in enumerate(labels))

    rows = []
    for labels, ranks in zip(all_labels, all_ranks, strict=True):
        ranked, ideal = [label for _, label in sorted(zip(ranks, labels, strict=True))], sorted(labels, reverse=True)
        mrr = sum(label / (place + 1) for place, label in enumerate(ranked)) / sum(labels)
        ndcg = [dcg(ranked[:depth]) / dcg(ideal[:depth]) for depth in (5, 10)]
        rows.append([roc_auc_score(labels, 1 / np.array(ranks)), mrr, *ndcg])
    return dict(zip(("auc", "mrr", "ndcg@5", "ndcg@10"), np.mean(rows, 0), strict=True))
