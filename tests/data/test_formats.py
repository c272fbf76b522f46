"""Telling prose from records, and UTF-8 from other encodings."""

import pytest

from snakelm.data.documents import read_shard
from snakelm.data.markers import CorpusFile
from snakelm.data.reading import Reading, Tally
from snakelm.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(files, key="text", tally=None, shards=1, **reading):
        corpus = [CorpusFile(tmp_path / name, name) for name in files]
        for file, content in zip(corpus, files.values(), strict=True):
            file.path.write_bytes(content.encode() if isinstance(content, str) else content)
        options = None, Reading(**reading), tally
        return [
            text for n in range(shards) for text in read_shard(corpus, key, n, shards, *options)
        ]

    return read


@pytest.fixture
def log(capsys):
    return lambda: " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize("name", ["a.txt", "a"])
@pytest.mark.parametrize(
    "prose",
    [
        "Sound, text, and image are the three media.",
        "Subject: audio, text, video\nHi Bob, thanks, and bye\nSee you, then, Al",
        "\tChapter One\n\tIt was dark.\n\tThe end.\n",
        "Roses are red,violets are blue\nSugar is sweet,and so are you\nThe end,my friend\n",
        '["a", "b"] is a list.',
    ],
)
def test_prose_is_read_whole(read, log, name, prose):
    assert read({name: prose}) == [prose]
    assert log() == "Files read: 1 as text"


def test_a_wrong_guess_names_the_way_to_force_a_format(read):
    prose = '[{"a":1}] is how a list of objects looks.'
    assert read({"a.txt": prose}) == read({"a": prose}, format="text") == [prose]
    with pytest.raises(UserError, match=r"data\.format: text or pass --format text"):
        read({"a": prose})


@pytest.mark.parametrize(
    ("kind", "content"),
    [("csv", "text\na\n"), ("csv", "n; text\n1; a"), ("tsv", "text\na"), ("json", '["a"]')],
)
def test_a_forced_format_outranks_the_name(read, kind, content):
    assert read({"a.txt": content}, format=kind) == ["a"]


@pytest.mark.parametrize("header", ["id,review (en)", "id, body", "id,Text"])
def test_a_table_without_the_column_is_refused(read, header):
    with pytest.raises(UserError, match="no column 'text'"):
        read({"a": f"{header}\n1,good\n2,bad\n"})


def test_records_under_other_names(read):
    assert read({"a.txt": "id\ttext\n1\ta\n", "b": '["b","c"]'}) == ["a", "b", "c"]
    with pytest.raises(UserError, match="line 1, column 1: not JSON"):
        read({"a": '# made today\n{"text":"a"}\n'})


@pytest.mark.parametrize("content", ["id\tbody\n1\ta\n", '# note\n{"text":"a"}\n', '["a","b"]'])
def test_text_that_looks_like_records_draws_a_warning(read, log, content):
    assert read({"a.txt": content}) == [content]
    assert "a.txt: read as one plain text, but looks like records" in log()


def test_a_key_that_plain_text_ignores_draws_a_warning(read, log):
    assert read({"a": "one", "b": "two"}, key="body") == ["one", "two"]
    assert "a and 1 more: read as one plain text, with no column 'body'" in log()


def test_a_readme_among_records_draws_a_warning(read, log):
    assert read({"README.md": "About", "a.jsonl": '{"text":"a"}'}) == ["About", "a"]
    said = log()
    assert "1 as text, 1 as JSONL" in said and "README.md: read as" in said
    assert "data.members" in said
    read({"README.md": "About", "a.txt": "a"})
    assert "warning" not in log()


def test_bare_quotes_do_not_join_rows_of_tsv(read):
    table = 'id\ttext\n1\t"Hello he said\n2\tsecond\n3\tthird is 5"\n4\tfourth\n'
    assert read({"a.tsv": table}) == ['"Hello he said', "second", 'third is 5"', "fourth"]
    assert read({"a.tsv": 'id\ttext\n1\t"two\nlines\there"\n'}) == ["two\nlines\there"]


@pytest.mark.parametrize("shards", [1, 3])
def test_joined_tables_lose_only_their_repeated_headers(read, shards):
    table, tally = '\ufeff"id", "text"\r\n1, "a, b"\r\n2, text\r\n', Tally()
    assert read({"a": 3 * table}, tally=tally, shards=shards) == 3 * ["a, b", "text"]
    assert tally.dropped == {"repeated header": 2} and tally.formats == {"CSV": 1}


@pytest.mark.parametrize("lines", [0, 10_000])
def test_utf8_is_known_however_late_it_shows(read, lines):
    content = lines * '{"text":"a"}\n' + '{"text":"中文文本"}'
    for data in content.encode(), content.encode("gb18030"):
        assert read({"a": data}, encoding="gb18030")[-1] == "中文文本"


def test_an_ambiguous_encoding_is_counted_in_a_warning(read, log):
    read({"a": "café naïve", "b": "é", "c": "café".encode("cp1252"), "d": "a"}, encoding="cp1252")
    assert "a and 1 more: read as cp1252, but also valid UTF-8" in log()


@pytest.mark.parametrize("space", ["", "\n"])
def test_wrapped_records_get_the_command_that_unwraps_them(read, space):
    with pytest.raises(UserError, match=r"jq -c '\.rows\[\]'"):
        read({"a.json": "{" + space + '"version": 1, "rows": [{"text": "a"}]}'})
