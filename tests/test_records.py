"""Input files as people save them."""

import codecs
import gzip
import io
import json
import re

import pytest

from nf4fuse.jobs.records import read_records

PROMPTS = ["007", " Grüße,\u2028a; b\x0c|\x85c ", 'null "x"']
TEXT = "".join(f"{prompt}\n" for prompt in PROMPTS)
JSONL = "".join(
    json.dumps({"id": str(i), "prompt": prompt}, ensure_ascii=False) + "\n"
    for i, prompt in enumerate(PROMPTS)
)


def table(separator=",", header=("id", "prompt")):
    quoted = ['"' + prompt.replace('"', '""') + '"' for prompt in PROMPTS]
    return "".join(f"{a}{separator}{b}\n" for a, b in [header, *enumerate(quoted)])


FILES = {"a.txt": TEXT, "a.jsonl": JSONL, "a.csv": table()}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "joined": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, **options):
        data = content if isinstance(content, bytes) else content.encode()
        if name == "-":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        else:
            (tmp_path / name).write_bytes(data)
        return [(record.prompt, record.others) for record in read_records(name, **options)]

    return read


@pytest.mark.filterwarnings("ignore:standard input is read as")
@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_clean_prompts(read, name, saved):
    others = [{} if name == "a.txt" else {"id": str(i)} for i in range(3)]
    for source in (name, "-"):
        assert read(source, SAVED[saved](FILES[name])) == [*zip(PROMPTS, others, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        table(";"), table("\t"), table("|"), table(", "), "sep=;\n" + table(";"), table() + ",\n",
        table(header=("id", "PROMPT")), table(header=('"id"', '" Text "')),
        table().replace("\n", ",,\n"),
    ],
    ids=lambda content: repr(content[:14]),
)  # fmt: skip
def test_separators_and_headers(read, content):
    assert read("a.CSV", content) == read("b.csv", table())


def test_cells_keep_their_breaks_and_a_lone_column_its_commas(read):
    assert read("a.csv", 'text\r\n"a\r\n\r\nb"\r\nc, d;e\r\n') == [("a\n\nb", {}), ("c, d;e", {})]
    assert read("a.csv", ",prompt\n0,a\n") == [("a", {"column 1": "0"})]
    assert read("a.csv", "prompt\n" + "a" * 200_000) == [("a" * 200_000, {})]


def test_what_could_be_misread_is_not(read):
    assert read("a.csv", 'prompt\na\n""\n') == [("a", {}), ("", {})]
    assert read("a.csv", '"a, b",text\nc,  d\n') == [("  d", {"a, b": "c"})]
    with pytest.warns(UserWarning, match="line 2 of a.tsv has a quoted cell with tabs"):
        read("a.tsv", 'id\ttext\n1\t"Stop\n2\t5"\n')
    for start in ("user name,prompt\n", "sep=,\nuser name,prompt\n"):
        with pytest.warns(UserWarning, match="standard input is read as CSV"):
            assert read("-", start + "a,b\n") == [("b", {"user name": "a"})]


def test_fields_formats_and_encodings_can_be_named(read):
    line = '{"text": "b", "Prompt": [1, 2], "q": "c"}'
    assert read("a.jsonl", line) == [([1, 2], {"text": "b", "q": "c"})]
    assert read("a.jsonl", line, field="Q") == [("c", {"text": "b", "Prompt": [1, 2]})]
    assert read("a.jsonl", line, format="text") == [(line, {})]
    assert read("a.txt", "é".encode("cp1252"), encoding="cp1252") == [("é", {})]
    with pytest.warns(UserWarning, match="is read as text"):
        assert read("-", "text, and more\n") == [("text, and more", {})]
    with pytest.warns(UserWarning, match="looks like jsonl, but is read as text"):
        assert read("a.txt", line) == [(line, {})]


@pytest.mark.parametrize("name", FILES)
def test_gzip_is_read(read, name):
    data = gzip.compress(SAVED["utf-16"](FILES[name]))
    assert read(f"{name}.GZ", data) == read(name, FILES[name])
    for damaged in (data[:-9], data[:10] + b"\xff" + data[11:], FILES[name]):
        with pytest.raises(ValueError, match=f"{name}.gz is no whole gzip file"):
            read(f"{name}.gz", damaged)


@pytest.mark.parametrize(
    ("content", "taken"), [("id,question\n1,a\n", "text"), (JSONL, "JSON Lines"), (table(), "CSV")]
)
def test_a_guess_is_announced(read, content, taken, recwarn):
    for name in ("-", "prompts.dat"):
        read(name, content)
        assert re.search(f"is read as {taken}.*--format", str(recwarn.pop().message))
    read("-", content, format="text")
    assert not recwarn


def test_a_quote_that_joins_the_rows_of_a_lone_column_is_pointed_out(read, recwarn):
    content = 'prompt\n"Stop\nhere\na 12"\n'
    read("a.csv", content)
    assert not recwarn
    with pytest.warns(UserWarning, match="line 2 of a.tsv has a quote that makes one prompt of 3"):
        read("a.tsv", content)


def test_a_chat_reads_messages_where_a_line_has_no_prompt(read):
    lines = '{"messages": [1], "id": 2}\n{"messages": [3], "text": "a"}\n'
    assert read("a.jsonl", lines, chats=True) == [([1], {"id": 2}), ("a", {"messages": [3]})]
    with pytest.raises(ValueError, match="--chat reads the messages"):
        read("a.jsonl", lines)


@pytest.mark.parametrize("name", FILES)
def test_an_empty_file_has_no_prompts(read, name):
    assert read(name, "") == read(name, "\ufeff\n \n") == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\n\ncaf\xe9\n", "line 3 of a.txt is not utf-8 text"),
        ("a.txt", "ab".encode("utf-16-le"), "line 1 of a.txt holds a NUL byte"),
        ("a.txt", "ab".encode("utf-16")[:-1], "a.txt, at or after line 1, is not utf-16"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3 of a.jsonl is not JSON"),
        ("a.json", '[{"text": "a"}]', "JSON Lines has one object on each line"),
        *(
            (name, json.dumps([{"text": "a"}] * 3, indent=2), "it begins a JSON array")
            for name in ("a.json", "-")
        ),
        ("-", '{\n  "text": "a"\n}', "it begins an indented JSON object"),
        ("a.parquet", b"PAR1\x15", "a.parquet is a Parquet file"),
        ("a.XLSX", b"PK\x03\x04", "a.XLSX is an Excel workbook"),
        ("a.jsonl.zst", b"(\xb5/\xfd", "is compressed, and not by gzip"),
        ("a.jsonl", '{"q": "a"}', "line 1 of a.jsonl has no field 'prompt' or 'text' among ['q']"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "has more than one field"),
        ("a.jsonl", "[" * 10**5, "line 1 of a.jsonl is nested"),
        ("a.jsonl", '{"text": ' + "[" * 200 + "]" * 200 + "}", "is nested more than 100"),
        (
            "a.csv",
            "id;q\n1;a\n",
            "line 1 of a.csv, has no field 'prompt' or 'text' among ['id', 'q']",
        ),
        (
            "a.jsonl",
            '{"prompt": "a", "text": "b"}\n{"text": "c"}',
            "line 2 of a.jsonl has no field",
        ),
        ("-", '[{"text": "a"}]', "JSON Lines has one object on each line"),
        ("a.csv", "text,\na, b\n", "line 2 of a.csv has 2 cells, and the header 1"),
        ("a.csv", "id,text,id\n", "has a name twice"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4 of a.csv has 3 cells, and the header 2"),
        ("a.csv", "text,id\na\n", "line 2 of a.csv has 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 of a.csv has a quote that is not closed"),
    ],
    ids=lambda value: str(value)[:24],
)
@pytest.mark.filterwarnings("ignore:standard input is read as")
def test_a_broken_line_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(name, content)


def test_the_limit_of_a_line_is_in_bytes(read):
    assert len(read("a.txt", "a" * 2**24 + "\r\nb")) == 2
    with pytest.raises(ValueError, match=r"line 2 of a\.txt is longer than the limit of 16 MiB"):
        read("a.txt", "a\n" + "é" * (2**23 + 1))
    with pytest.raises(ValueError, match=r"line 2 of a\.csv starts a row past the limit"):
        read("a.csv", 'text\n"' + ("a" * 2**20 + "\n") * 17)
