"""CHAIR, diversity and SigLIPScore, against values that are worked out from their definitions."""

import json

import pytest
from support import needs_download, needs_torch, require_module

import caption_jax
from caption_jax import UserError

CATEGORIES = ["person", "dog", "hot dog", "toilet", "chair", "elephant", "train", "teddy bear", "bear", "knife", "bus"]


@pytest.fixture
def write_coco(tmp_path):
    def write_annotations(*images):
        """Each image is a pair of its annotated categories and its reference caption."""
        entries = [{"id": index, "file_name": f"{index}.jpg"} for index in range(len(images))]
        boxes = [
            {"image_id": i, "category_id": CATEGORIES.index(n)} for i, (names, _) in enumerate(images) for n in names
        ]
        categories = [{"id": index, "name": name} for index, name in enumerate(CATEGORIES)]
        captions = [{"image_id": index, "caption": caption} for index, (_, caption) in enumerate(images)]
        for name, fields in (
            ("instances", {"annotations": boxes, "categories": categories}),
            ("captions", {"annotations": captions}),
        ):
            (tmp_path / f"{name}_val2014.json").write_text(json.dumps({"images": entries, **fields}))
        return tmp_path / "captions_val2014.json"

    return write_annotations


@pytest.mark.parametrize(
    ("categories", "reference", "caption", "false_count", "mention_count"),
    [
        (["dog"], "A pet.", "Two puppies and a beagle.", 0, 2),
        (["hot dog"], "Food.", "Two hot dogs beside knives.", 1, 2),
        (["dog"], "A woman walks.", "Men walk a dog on a bus.", 1, 3),
        (["elephant"], "Wildlife.", "A baby elephant and a baby.", 1, 2),
        (["train"], "Rails.", "A passenger train.", 0, 1),
        (["toilet"], "A bathroom.", "A toilet with its seat up.", 0, 1),
        (["bear"], "Wildlife.", "A teddy bear, a teddy bear and a bear.", 2, 3),
    ],
)
def test_chair_follows_its_definition(write_coco, categories, reference, caption, false_count, mention_count):
    references = write_coco((categories, reference), ([], "The sky."))
    scores = caption_jax.score({0: caption, 1: "Clouds."}, references, metrics="chair", meteor=False)
    assert (scores["CHAIRs"], scores["CHAIRi"]) == pytest.approx(
        (50 * bool(false_count), 100 * false_count / mention_count)
    )


def test_invalid_metric_inputs_are_explained(write_coco, tmp_path):
    references, predictions = write_coco(([], "a"), ([], "b")), {0: "a", 1: "b"}
    (tmp_path / "other.json").write_text('{"images": [], "annotations": [], "categories": []}')
    for options, message in [
        ({"metrics": "clip"}, "Choose from chair"),
        ({"instances": references}, "Add --metrics chair"),
        ({"metrics": "chair", "instances": references}, "not a COCO instance"),
        ({"metrics": "chair", "instances": tmp_path / "other.json"}, "lack these images"),
    ]:
        with pytest.raises(UserError, match=message):
            caption_jax.score(predictions, references, meteor=False, **options)


def test_diversity_counts_words_ngrams_and_copies(tmp_path):
    (tmp_path / "captions.csv").write_text(
        "image,caption,split\na.jpg,A dog runs.,train\nd.jpg,x,val\nb.jpg,x,test\nc.jpg,y,test\n"
    )
    scores = caption_jax.score(
        {"b.jpg": "a dog runs", "c.jpg": "a dog sits"}, tmp_path, "test", metrics=["diversity"], meteor=False
    )
    assert [
        scores[name] for name in ("vocabulary_used", "novel_captions", "distinct-1", "distinct-2")
    ] == pytest.approx([4, 50, 400 / 6, 75])


@pytest.mark.slow
@needs_download
@needs_torch
@require_module("skimage")
def test_siglip_score_equals_the_cosine_of_transformers(tmp_path):
    import numpy as np
    import torch
    from PIL import Image
    from skimage import data
    from tokenizers import Tokenizer
    from transformers import SiglipModel

    from caption_jax.encoders.weights import find_weights

    (image := Image.fromarray(data.chelsea())).save(tmp_path / "a.png")
    (tmp_path / "captions.csv").write_text("image,caption\na.png,unused\n")
    scores = caption_jax.score({"a.png": "a tabby cat"}, tmp_path, metrics="siglip_score", meteor=False)
    name = "google/siglip-base-patch16-224"
    token_ids = Tokenizer.from_file(str(find_weights(name, "tokenizer.json"))).encode("a tabby cat").ids
    pixels = (
        torch.tensor(np.array(image.resize((224, 224), Image.Resampling.BICUBIC)) / 127.5 - 1).float().permute(2, 0, 1)
    )
    with torch.no_grad():
        output = SiglipModel.from_pretrained(name)(torch.tensor([(token_ids + [1] * 64)[:64]]), pixels[None])
    assert scores["SigLIPScore"] == pytest.approx(100 * float(output.image_embeds @ output.text_embeds.T), abs=0.3)
