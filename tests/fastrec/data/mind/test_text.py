import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.data.mind import Lexicon, News, tokenize


def news_of(titles, categories=None):
    blank = [""] * len(titles)
    return News([str(row) for row in range(len(titles))], categories or blank, blank, titles, blank)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ('Trump\'s 2020 plan: "Why?"', "trump s 2020 plan why ?"),
        ("北京iPhone１１发布，好。", "北 京 iphone11 发 布 , 好 。"),
        ("東京のニュース", "東 京 の ニ ュ ー ス"),
        ("Cafe\u0301 CAFÉ Straße", "café café strasse"),
        ("Привет, мир", "привет , мир"),
        ("हिन्दी समाचार", "हिन्दी समाचार"),
        ("서울 날씨", "서울 날씨"),
        ("ที่นี่", "ที่ นี่"),
        ("win🎉\u00a0now", "win 🎉 now"),
    ],
)
def test_tokens_in_any_script(text, tokens):
    assert tokenize(text) == tokens.split()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(" \t\u00a0aAé\u0301.-北🎉ß1", max_size=14) | st.text(max_size=8), min_size=1, max_size=5))
def test_encoding_a_column_equals_tokenising_each_text(titles):
    lexicon, articles = Lexicon.fit(news_of(titles), title_length=4)
    decoded = [[lexicon.words[token - 2] for token in articles.title[row]] for row in range(len(titles))]
    assert decoded == [tokenize(title)[:4] for title in titles]


def test_rare_and_unseen_words_are_unknown_and_unseen_categories_absent():
    lexicon, _ = Lexicon.fit(news_of(["b a b", "a b rare"], ["Sports", "sports"]), min_count=2)
    assert (lexicon.words, lexicon.categories, lexicon.subcategories) == (["b", "a"], ["sports"], [])
    articles = lexicon.encode(news_of(["A rare new b", ""], ["SPORTS", "new"]))
    assert articles.title.padded(4).tolist() == [[3, 1, 1, 2], [0, 0, 0, 0]]
    assert articles.category.tolist() == [1, 0]
