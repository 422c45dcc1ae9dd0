"""JSON by schema. A random model has no sense of JSON, so all of the form is the grammar's."""

import json

import pytest

import nf4fuse
import tiny

pytest.importorskip("llguidance", reason="needs llguidance: install nf4fuse[schema]")
jsonschema = pytest.importorskip("jsonschema", reason="needs jsonschema: install nf4fuse[dev]")

TOKENIZER = tiny.byte_tokenizer()
WORD = {"type": "string", "maxLength": 4}


def closed(**properties):
    others = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | others


SCHEMAS = [
    closed(name=WORD, age={"type": "integer", "minimum": -3, "maximum": 120}),
    {"type": "array", "items": {"enum": ["é😀", None, {"a": []}]}, "minItems": 1, "maxItems": 3},
    {"$defs": {"a": {"anyOf": [{"type": "null"}, closed(next={"$ref": "#/$defs/a"})]}}}
    | closed(first={"$ref": "#/$defs/a"}, flag={"type": "boolean"}),
    closed(day={"type": "string", "format": "date"}, code=WORD | {"pattern": "^[A-Z]{2}$"}),
    {"type": "number", "minimum": 0, "maximum": 9},
]  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its head is wider than the tokenizer, as most are."""
    folder = tiny.save_llama(tmp_path_factory.mktemp("wide"), vocab_size=300, eos_token_id=2)
    return nf4fuse.load(folder, device_map="cpu")


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_answers_validate_unless_they_are_cut(model, schema):
    options = {"temperature": 1.5, "seed": 0, "max_new_tokens": 150, "json_schema": schema}
    found = nf4fuse.generate(model, TOKENIZER, ["a"] * 40, **options)
    whole = [each.text for each in found if each.finish_reason == "stop"]
    assert len(set(whole)) >= 10 and len(whole) >= 30
    for text in whole:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_drafts_and_the_runner_change_no_token(model):
    schema = {"type": "array", "items": closed(key={"enum": [1, 2]}), "minItems": 9}
    options = {"max_new_tokens": 100, "json_schema": json.dumps(schema)}
    with tiny.counting() as calls:
        drafted = nf4fuse.generate(model, TOKENIZER, ["ab"], **options)
    assert len(calls) < 100
    assert drafted == nf4fuse.generate(model, TOKENIZER, ["ab"], draft_tokens=0, **options)
    with tiny.watching(model):
        assert drafted == nf4fuse.generate(model, TOKENIZER, ["ab"], **options)


def chain(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ([], "must be a JSON object: got"),
        ("{", "must be a JSON object: Expecting"),
        ({"type": "text"}, "cannot be followed: Invalid type: text$"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#"}, "no token can continue it"),
        ({"const": "a" * 2**18}, "bytes, past the limit of 262144"),
        (chain(3000), "nested too deeply"),  # it overflows llguidance's stack
        pytest.param(
            {"allOf": [{"pattern": str(i)} for i in range(500)]}, "too complex",
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_a_schema_that_cannot_be_followed_says_why(model, schema, message):
    with pytest.raises(ValueError, match=f"json_schema.*{message}"):
        nf4fuse.generate(model, TOKENIZER, ["a"], json_schema=schema)


def test_an_error_in_the_trial_of_a_schema_refuses_it(model, tmp_path, monkeypatch):
    schema = {"const": "tried once"}
    (tmp_path / "llguidance.py").write_text("raise MemoryError('no room')")
    with monkeypatch.context() as patches:
        patches.setenv("PYTHONPATH", str(tmp_path))  # only the trial's process reads it
        with pytest.raises(ValueError, match=r"cannot be followed: .*MemoryError: no room"):
            nf4fuse.generate(model, TOKENIZER, ["a"], json_schema=schema)
    assert nf4fuse.generate(model, TOKENIZER, ["a"], json_schema=schema)[0].text == '"tried once"'
