"""News recommendation data in MIND's format: files -> split -> batches."""

from fastrec.data.mind.batches import ArticleBatch, ClickBatch, Clicks, collate, collate_articles
from fastrec.data.mind.reader import read_impressions, read_news
from fastrec.data.mind.split import Articles, Impressions, News, Split
from fastrec.data.mind.synthetic import synthetic_mind
from fastrec.data.mind.text import Lexicon, tokenize

__all__ = [
    "ArticleBatch",
    "Articles",
    "ClickBatch",
    "Clicks",
    "Impressions",
    "Lexicon",
    "News",
    "Split",
    "collate",
    "collate_articles",
    "read_impressions",
    "read_news",
    "synthetic_mind",
    "tokenize",
]
