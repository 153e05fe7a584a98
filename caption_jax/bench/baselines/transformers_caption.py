"""Captions images with transformers, as a baseline for `caption-jax caption --model pretrained:smolvlm-base`.

Run it as `python -m caption_jax.bench.baselines.transformers_caption IMAGE...`. It uses the same weights, prompt,
single tile and search, and does not import JAX.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from caption_jax.common.files import PRETRAINED_DIRECTORY, read_json
from caption_jax.common.hub import download_file

_REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
_BATCH_SIZE = 8


def generate_captions(paths: Sequence[str]) -> Iterator[str]:
    """Yield the caption of each image file, in float32 on a CPU."""
    config = read_json(PRETRAINED_DIRECTORY / "smolvlm-base" / "model.json")["config"]
    # A local directory saves the requests to the Hub, which caption-jax does not make either.
    names = ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    names += ["preprocessor_config.json", "processor_config.json", "chat_template.json"]
    [directory] = {download_file(_REPOSITORY, name).parent for name in names}
    processor = transformers.AutoProcessor.from_pretrained(
        directory, do_image_splitting=False, size={"longest_edge": 512}
    )
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": config["model"]["prompt"]}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    for batch in itertools.batched(paths, _BATCH_SIZE):
        images = [[Image.open(path).convert("RGB")] for path in batch]
        inputs = processor(text=[prompt] * len(batch), images=images, return_tensors="pt")
        tokens = model.generate(
            **inputs,
            num_beams=config["decode"]["beam"],
            max_new_tokens=config["decode"]["max_length"],
            length_penalty=config["decode"]["length_penalty"],
        )
        yield from processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    for image_path, caption in zip(sys.argv[1:], generate_captions(sys.argv[1:]), strict=True):
        print(image_path, caption.strip(), sep="\t")
