"""Qwen's models with vision: text on the engine, and fused blocks with images."""

import pytest
import torch

import tiny
from nf4fuse import load, patch
from nf4fuse.hf.families.registry import FAMILIES
from test_engine import LONG
from test_engine import check_on_the_engine as check_score_and_generate
from test_model_generate import check_on_the_engine, outcome
from test_multimodal import stock
from tiny import CLOSE, counting, distance, transformers

IMAGE, VIDEO, START, END = 92, 93, 94, 95
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 64}
_WIDE = {"intermediate_size": 64, "out_hidden_size": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
# Of each class: the changes to its tower and to its text model.
CLASSES = {
    "Qwen2VLForConditionalGeneration": ({"embed_dim": 64}, {}),
    "Qwen2_5_VLForConditionalGeneration": (_WIDE | {"fullatt_block_indexes": [1]}, _WINDOW),
    "Qwen3VLForConditionalGeneration": (
        _WIDE | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        {"head_dim": 16},
    ),
}


@pytest.fixture(scope="module", params=CLASSES)
def pair(request, tmp_path_factory):
    kind = getattr(transformers, request.param)
    tower, changes = CLASSES[request.param]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    config = kind.config_class(
        text_config=tiny._COMMON | tiny.CONFIGS["llama"] | changes | {"rope_parameters": rope},
        vision_config=_TOWER | tower,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = kind(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and "language_model" in name:  # biases and norms
            parameter.data += torch.randn_like(parameter) / 3
    model.save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return stock(folder, request.param), load(folder, device_map="cpu")


def with_an_image():
    ids = torch.tensor([[5, 17, START, *[IMAGE] * 6, END, 40, 22]])
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.randn(24, 3 * 2 * 4 * 4, generator=torch.manual_seed(0)),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
    }


def test_every_family_with_other_media_is_here():
    assert {
        family.multimodal_class for family in FAMILIES if not family.text_class
    } == CLASSES.keys()


def test_text_runs_on_the_engine(pair):
    assert len(patch(pair[1], strict=True).blocks) == 2
    check_score_and_generate(*pair, LONG[:2])
    check_on_the_engine(*pair)
    types = torch.zeros_like(tiny.MASK)  # as its processor gives for text
    check_on_the_engine(*pair, mm_token_type_ids=types, num_return_sequences=2, do_sample=True)


@torch.no_grad()
def test_images_take_fused_blocks(pair):
    theirs, ours = pair
    with counting() as calls:
        found = ours(**with_an_image()).logits
    assert calls.count("block") == 2
    assert distance(found, theirs(**with_an_image()).logits) < CLOSE
    with counting() as calls:
        made = outcome(ours, **with_an_image())
    assert calls.count("block") == 2 * 8
    assert made == outcome(theirs, **with_an_image())
    check_on_the_engine(theirs, ours)  # the image has left no shift of positions behind


def test_gradients_with_an_image(pair):
    grads = []
    for model in pair:
        inputs = with_an_image()
        pixels = inputs["pixel_values"].requires_grad_()
        grads += torch.autograd.grad(model(**inputs).logits.square().mean(), pixels)
    assert distance(grads[1], grads[0]) < 10 * CLOSE


def test_tensor_parallelism_refuses_it_by_name(pair):
    from nf4fuse.hf.splitting.cuts import cuts_of

    with pytest.raises(ValueError, match=f"cannot be split .* is a {type(pair[0]).__name__}"):
        cuts_of(pair[0], 0, 2)
