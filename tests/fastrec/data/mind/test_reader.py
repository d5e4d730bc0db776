import csv
import gzip
import io

import numpy as np
import pytest

from fastrec.data.mind import Lexicon, read_impressions, read_news, reader
from fastrec.data.mind.vectors import read_word_vectors
from tests.support.mind import real_sample

NEWS = (
    'N1\tsports\tgolf\t"Unbalanced quote\tAn abstract, 5" long\thttps://example.org\t[]\t[]\n'
    "007\tnews\tworld\t北京的天气\t\t\t[]\t[]\n"
    "doc-1\tnews\t\tNULL\tNA\t\t[]\t[]\n"
)
BEHAVIORS = "9\tU1\t11/9/2019 9:05:58 AM\tN1 007 doc-1\tdoc-1-1 007-0\n03\tU2\t11/9/2019 9:06:00 AM\t\tN1-0 007-1\n"
IDS = ["N1", "007", "doc-1"]


def as_csv(text, separator, **options):
    written = io.StringIO()
    csv.writer(written, delimiter=separator, **options).writerows(line.split("\t") for line in text.splitlines())
    return written.getvalue()


SPELLINGS = {
    "plain": lambda text, header: text,
    "windows": lambda text, header: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text, header: text.replace("\n", "\r"),
    "no last newline": lambda text, header: text.rstrip("\n"),
    "empty rows": lambda text, header: "\n" + text.replace("\n", "\n\t\t\t\t\n \n"),
    "trailing tabs": lambda text, header: text.replace("\n", "\t\t\n"),
    "padded": lambda text, header: text.replace("\t", " \t "),
    "quoted": lambda text, header: '"' + text.replace('"', '""').replace("\t", '"\t"').replace("\n", '"\n"')[:-1],
    "header": lambda text, header: f"{header}\n{text}",
    "title and header": lambda text, header: f"Export\t\t\t\t\n\n{header.upper()}\n{text}",
    "one-word title": lambda text, header: "Export" + "\t" * header.count("\t") + f"\n{text}",
    "titles": lambda text, header: f"News, by day, all, new\nSaved on\t2024-03-01\n{text}",
    "commas": lambda text, header: as_csv(text, ","),
    "semicolons and title": lambda text, header: f"News, by day\n;;;;\n{as_csv(text, ';')};;;;\n",
    "quoted bars and header": lambda text, header: as_csv(f"{header}\n{text}", "|", quoting=csv.QUOTE_ALL),
    "data frame": lambda text, header: as_csv(
        "\n".join(f"{n or ''}\t{line}" for n, line in enumerate([f"key of {header}", *text.splitlines()])), ","
    ),
    "reordered": lambda text, header: "".join(
        "\t".join(line.split("\t")[::-1]) + "\n" for line in [header, *text.splitlines()]
    ),
}


def saved(folder, text, name="file.tsv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_files_read_alike_however_they_were_saved(tmp_path, spell):
    saved(tmp_path, spell(NEWS, "News ID\tCategory\tSubCategory\tTitle\tAbstract\tURL\tE1\tE2"), "news.tsv")
    saved(tmp_path, spell(BEHAVIORS, "impression_id\tuser_id\ttime\thistory\timpressions"), "behaviors.tsv")
    news = read_news(tmp_path)
    assert list(news.ids) == IDS
    assert (news.category, news.subcategory) == (("sports", "news", "news"), ("golf", "world", ""))
    assert news.title == ('"Unbalanced quote', "北京的天气", "NULL")
    assert news.body == ('An abstract, 5" long', "", "NA")
    impressions = read_impressions(tmp_path, news.ids, history_length=2)
    assert impressions.ids == ["9", "03"]
    assert impressions.history.padded(3, -1).tolist() == [[1, 2, -1], [-1, -1, -1]]
    assert impressions.candidates.padded(2).tolist() == [[2, 1], [0, 1]]
    assert impressions.clicked.tolist() == [True, False, False, True]


def test_compressed_short_and_repeated_rows(tmp_path):
    saved(tmp_path, gzip.compress(b"N1\ta\tb\tOnly a title\n" * 2), "news.tsv.gz")
    news = read_news(tmp_path)
    assert (news.ids, news.title, news.body) == (("N1",), ("Only a title",), ("",))


def test_a_csv_copy_with_texts_of_several_lines(tmp_path, capsys):
    saved(tmp_path, 'Export\nN1,a,b,"One, two","First\nsecond"\nN2,a,b,Three,\n', "News.CSV")
    news = read_news(tmp_path)
    assert (news.ids, news.title, news.body) == (("N1", "N2"), ("One, two", "Three"), ("First\nsecond", ""))
    assert "line 1: left out as a title: 'Export'" in capsys.readouterr().err


def test_unlabelled_impressions_can_be_ranked_but_not_learned_from(tmp_path):
    path = saved(tmp_path, BEHAVIORS + "10\tU3\t\tN1\tdoc-1 N1\n")
    impressions = read_impressions(path, IDS, labels=False)
    assert impressions.clicked is None
    assert impressions.candidates.padded(2).tolist() == [[2, 1], [0, 1], [2, 0]]
    with pytest.raises(ValueError, match="line 3: candidate doc-1 has no label"):
        read_impressions(path, IDS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "has no rows"),
        (NEWS.replace("\t", ","), "line 1: not valid CSV"),
        (NEWS.replace("\t", " "), "line 1: 1 tab-separated"),
        ("N1,a,b,One,\nN2,a,b,Two, or three,\n", "line 2: 6 comma-separated .* expected 5, as in line 1"),
        (NEWS + "N4\ta\tb\ttab\tin title\tbody\turl\t[]\t[]\n", "line 4: 9 tab-separated"),
        (NEWS + "N1\ta\tb\tAnother title\n", "line 4: article N1 was listed before"),
        (NEWS + "\ta\tb\tNo id\n", "line 4: the article id"),
        ("id\tcategory\tsubcategory\tname\nN1\ta\tb\tc\n", "line 1: the header has no column named title"),
        (NEWS.encode("utf-16"), "not UTF-8"),
        ("N1\ta\tb\tCafé\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_news_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_news(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("4\tU\t\tN1 N99\tN1-1", "'N99' is not an article"),
        ("4\tU\t\tN1\tN1-2", "'N1-2' is not an article"),
        ("4\tU\t\tN1\t", "the impression has no candidates"),
        ("\tU\t\tN1\tN1-1", "the impression has no id"),
        ("4\tU\t\tN1", "4 tab-separated"),
    ],
)
def test_a_bad_impression_is_refused_with_its_line(tmp_path, monkeypatch, row, message):
    monkeypatch.setattr(reader, "ROWS_PER_CHUNK", 3)
    with pytest.raises(ValueError, match=f"line 6: {message}"):
        read_impressions(saved(tmp_path, f"{BEHAVIORS * 2}\n{row}\n"), IDS)


@pytest.mark.parametrize("header", ["", "6 2\n"])
def test_word_vectors_of_glove_and_word2vec(tmp_path, header):
    text = header + "Paris 9 9 \nparis 1 2\nPARIS 8 8\n. . . 7 7\nunused 0 0\nRome -3e-1 4\n"
    vectors = read_word_vectors(saved(tmp_path, text), ["rome", "absent", ".", "paris"])
    assert vectors.ids.tolist() == [2, 5]
    np.testing.assert_allclose(vectors.values, [[-0.3, 4], [1, 2]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1\n", "line 2: expected 2"),
        ("a 1 2\nb 1 2 3\n", "line 2: expected 2"),
        ("a 1,5 2\n", "line 1: expected 2"),
        ("a nan 2\n", "line 1: expected 2 finite"),
        ("a,1,2\n", "line 1: expected a word"),
        ("z 1 2\n", "none of the articles' words"),
        (b"1 2\na \x00\x00\x80\x3f\x00\x00\x00\x40", "not UTF-8 text"),
    ],
)
def test_bad_word_vectors_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_word_vectors(saved(tmp_path, text), ["a", "b"])


def test_the_real_sample_reads_as_a_plain_split_does():
    folder = real_sample() / "dev"
    news = read_news(folder)
    impressions = read_impressions(folder, news.ids)
    rows = [line.split("\t") for line in (folder / "behaviors.tsv").read_text().splitlines()]
    assert impressions.ids == [row[0] for row in rows]
    assert [news.ids[n] for n in impressions.history.values] == [name for row in rows for name in row[3].split()[-50:]]
    shown = zip(impressions.candidates.values, impressions.clicked, strict=True)
    assert [f"{news.ids[n]}-{clicked:d}" for n, clicked in shown] == [name for row in rows for name in row[4].split()]
    assert Lexicon.fit(news)[1].title.lengths.mean() == pytest.approx(11.7, abs=0.3)
