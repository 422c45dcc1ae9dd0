"""Input files as people save them."""

import codecs
import datetime
import decimal
import gzip
import io
import json
import re

import pytest

from nf4fuse.jobs.records import read_records

pytest.importorskip("ijson", reason="needs ijson: install nf4fuse[hf]")

PROMPTS = ["007", " Grüße,\u2028a; b\x0c|\x85c ", 'null "x"']
TEXT = "".join(f"{prompt}\n" for prompt in PROMPTS)
JSONL = "".join(
    json.dumps({"id": str(i), "prompt": prompt}, ensure_ascii=False) + "\n"
    for i, prompt in enumerate(PROMPTS)
)
ARRAY = (
    json.dumps(list(map(json.loads, JSONL.split("\n")[:-1])), indent=2, ensure_ascii=False) + "\n"
)


def table(separator=",", header=("id", "prompt")):
    quoted = ['"' + prompt.replace('"', '""') + '"' for prompt in PROMPTS]
    return "".join(f"{a}{separator}{b}\n" for a, b in [header, *enumerate(quoted)])


FILES = {"a.txt": TEXT, "a.jsonl": JSONL, "a.csv": table(), "a.json": ARRAY}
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
    assert read("a.txt", '{"q": 1}\ntext\n') == [('{"q": 1}', {}), ("text", {})]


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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'id\ttext\n1\t"Stop\n2\there\n3\ta 12"\n'),
        ("a.tsv", 'text\tid\n"Stop\t1\nhere\t2\na 12"\t3\n'),
        ("a.csv", 'id|text\n1|"Stop\n2|here\n3|a 12"\n'),
        ("a.tsv", 'id\ttext\tnote\n1\t"Stop\n2\tb\tc\n3\t12"\tz\n'),
        ("a.tsv", 'prompt\n"Stop\nhere\na 12"\n'),
    ],
)
def test_a_quote_that_may_be_a_stray_one_joins_no_rows(read, name, content):
    with pytest.raises(ValueError, match=f"line 2 of {name} opens a quote that makes one row of 3"):
        read(name, content)


def test_a_quoted_line_break_that_is_not_in_doubt_is_kept(read):
    assert read("a.csv", 'Title\n"id\n(old)",text\n1,a\n') == [("a", {"id\n(old)": "1"})]
    assert read("a.tsv", 'text\tid\n"a\nb"\t1\n') == [("a\nb", {"id": "1"})]
    assert read("a.tsv", 'id\ttext\n1\t"a\nb"\n') == [("a\nb", {"id": "1"})]
    assert read("a.csv", 'text\n"a\nb"\n') == read("a.tsv", 'text\n"a\nb"\n', format="csv")


@pytest.mark.filterwarnings("ignore:a.dat is read as CSV")
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.tab", "a.dat"])
@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize(
    "title", ["My prompts\n", 'Report, March\n12" disks\n\n', "My prompts{0}\n{0}\n", "a{0}b\n\n"]
)
def test_a_title_above_the_header_is_passed_over(read, name, separator, title):
    assert read(name, title.format(separator) + table(separator)) == read("b.csv", table())


def test_on_standard_input_the_first_line_decides(read):
    with pytest.warns(UserWarning, match="standard input is read as text"):
        assert [prompt for prompt, _ in read("-", "A\nid,text\n")] == ["A", "id,text"]


def test_an_array_keeps_its_numbers_and_its_text(read):
    items = [{"text": "a\ud800\x00", "id": 2**70, "score": 0.1, "big": 1e300}, "b"]
    expected = [("a\ud800\x00", {"id": 2**70, "score": 0.1, "big": 1e300}), ("b", {})]
    assert read("a.json", json.dumps(items)) == expected
    assert read("a.json", " [\n]") == []


def test_an_array_on_one_line_is_read_as_it_comes(read, monkeypatch):
    for module in ("arrays", "lines"):
        monkeypatch.setattr(f"nf4fuse.jobs.{module}.MAX_LINE_BYTES", 2**18)
    monkeypatch.setattr("nf4fuse.jobs.lines._PIECE_LETTERS", 1000)
    items = [{"text": "\ufeffé" * 500}] * 300
    assert read("a.json", json.dumps(items, ensure_ascii=False)) == [("\ufeffé" * 500, {})] * 300
    with pytest.raises(ValueError, match=r"item 2 of a\.json is longer than the limit"):
        read("a.json", json.dumps(["a", "a" * 2**19]))


def parquet(**columns):
    pa = pytest.importorskip("pyarrow", reason="needs pyarrow: install nf4fuse[hf]")
    from pyarrow.parquet import write_table

    write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.parquet", "a.PQ"])
def test_parquet_gives_the_prompts_of_json_lines(read, name):
    expected = read("b.jsonl", JSONL)
    assert read(name, parquet(id=list("012"), Prompt=PROMPTS)) == expected
    assert read(name, parquet(id=list("012"), text=list(map(str.encode, PROMPTS)))) == expected


def test_parquets_other_columns_become_json(read):
    pa = pytest.importorskip("pyarrow", reason="needs pyarrow: install nf4fuse[hf]")
    day = datetime.date(2024, 2, 29)
    content = parquet(
        text=["a", "b"],
        day=[day, None],
        time=pa.array([1_000_000_001, None], pa.timestamp("ns")),
        price=[decimal.Decimal("1.10"), None],
        image=[{"bytes": b"\xff\x00", "days": [day]}, None],
        tags=pa.array([[("k", day)], None], pa.map_(pa.string(), pa.date32())),
    )
    (_, first), (_, second) = read("a.parquet", content)
    assert first == {
        "day": "2024-02-29",
        "time": "1970-01-01 00:00:01.000000001",
        "price": "1.10",
        "image": {"bytes": "/wA=", "days": ["2024-02-29"]},
        "tags": [["k", "2024-02-29"]],
    }
    assert second == dict.fromkeys(first)


def test_parquets_messages_and_faults(read):
    messages = [{"role": "user", "content": "a", "name": "b"}, {"role": "user", "content": "c"}]
    assert read("a.parquet", parquet(messages=[messages]), chats=True) == [(messages, {})]
    for name, content, message in (
        ("a.parquet", parquet(text=["a", "b", None]), "row 3 of a.parquet must be a string"),
        ("a.parquet", parquet(text=[b"\xff"]), "row 1 of a.parquet is bytes that are no UTF-8"),
        ("a.parquet", parquet(q=["a"]), "a.parquet has no field 'prompt' or 'text'"),
        ("a.parquet.gz", gzip.compress(parquet(text=["a"])), "Parquet needs a plain file"),
    ):
        with pytest.raises(ValueError, match=message):
            read(name, content)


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
        ("a.json", '[{"text": "a"}, {"text": "b"', "a.json is not JSON after 1 items"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "it must be one JSON array"),
        ("a.json", '[{"text": "a"}, 5]', "item 2 of a.json must be an object or a string, got 5"),
        ("a.json", '[{"instruction": "a"}]', "item 1 of a.json has no field 'prompt' or 'text'"),
        ("a.json", "[" * 200 + "]" * 200, "item 1 of a.json must be an object"),
        ("a.json", '[{"text": ' + "[" * 2000 + "]" * 2000 + "}]", "is nested more than 100"),
        ("a.txt", '{"text": "a"}', "pass --format jsonl or --format text"),
        ("a.txt", "Prompts\nid\tprompt\n1\ta\n", "pass --format csv or --format text"),
        ("a.csv", "id,q,kind\n1,a,text\n2,b,code\n", "line 1 of a.csv, has no field"),
        ("a.csv", "q,kind,note\na,image,\nb,text,x\nc,code,y\n", "line 1 of a.csv, has no field"),
        ("a.tsv", "Prompt\nid\tprompt\n1\ta\n", "lines 1 and 2 of a.tsv could each be its header"),
        ("a.csv", "A title\n" * 10 + "id,text\n", "has no field 'prompt' or 'text'"),
        ("-", '{\n  "text": "a"\n}', "it begins an indented JSON object"),
        ("a.parquet", b"PAR1\x15", "a.parquet cannot be read as Parquet"),
        ("a.XLSX", b"PK\x03\x04", "a.XLSX is an Excel workbook"),
        ("a.jsonl.zst", b"(\xb5/\xfd", "is compressed, and not by gzip"),
        ("a.jsonl", '{"q": "a"}', "line 1 of a.jsonl has no field 'prompt' or 'text' among ['q']"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "has more than one field"),
        ("a.jsonl", '{"a":' * 10**5, "line 1 of a.jsonl is nested"),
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
