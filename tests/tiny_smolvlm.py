"""Writes a random SmolVLM checkpoint of a few kilobytes, in the layout of the published one."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from caption_jax.text.byte_pairs import learn_byte_pairs

CORPUS = ["User: Assistant: Write a short caption for this image.", "A red circle is left of a blue square."]
ADDED_TOKENS = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
VISION = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = {"hidden_size": 24, "intermediate_size": 14, "num_attention_heads": 6, "num_hidden_layers": 2}


def list_tensor_shapes(vocab_size):
    vision = {"embeddings.patch_embedding": (8, 3, 4, 4), "post_layernorm": (8,)}
    vision_layer = {"layer_norm1": (8,), "layer_norm2": (8,), "mlp.fc1": (10, 8), "mlp.fc2": (8, 10)}
    vision_layer |= {f"self_attn.{name}_proj": (8, 8) for name in ("q", "k", "v", "out")}
    vision |= {f"encoder.layers.0.{name}": shape for name, shape in vision_layer.items()}
    text_layer = {"input_layernorm": (24,), "post_attention_layernorm": (24,), "mlp.down_proj": (24, 14)}
    text_layer |= {"mlp.gate_proj": (14, 24), "mlp.up_proj": (14, 24)}
    text_layer |= {f"self_attn.{name}_proj": (24 if name in "qo" else 8, 24) for name in "qkvo"}
    return {
        **{f"model.vision_model.{name}.weight": shape for name, shape in vision.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in vision.items()},
        **{f"model.text_model.layers.{n}.{name}.weight": shape for name, shape in text_layer.items() for n in (0, 1)},
        "model.vision_model.embeddings.position_embedding.weight": (36, 8),
        "model.connector.modality_projection.proj.weight": (24, 32),
        "model.text_model.embed_tokens.weight": (vocab_size, 24),
        "model.text_model.norm.weight": (24,),
        "lm_head.weight": (vocab_size, 24),
    }


def write_checkpoint(directory, dtype=jnp.bfloat16):
    """Write the files, and return the settings that select them. An image has 3 x 3 tokens."""
    directory.mkdir(exist_ok=True)
    tokenizer = learn_byte_pairs(CORPUS, 1, 400)
    vocab = tokenizer["model"]["vocab"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer["added_tokens"] = [
        {"id": index, "content": text, **flags} for index, text in enumerate(ADDED_TOKENS, len(vocab))
    ]
    vocab_size = len(vocab) + len(ADDED_TOKENS)
    text_config = {"num_key_value_heads": 2, "rope_theta": 50.0, "rms_norm_eps": 0.01, "vocab_size": vocab_size}
    config = {
        "model_type": "idefics3",
        "image_token_id": vocab_size - 2,
        "pad_token_id": 0,
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "vision_config": VISION | {"image_size": 24, "patch_size": 4},
        "text_config": TEXT | text_config | {"model_type": "llama"},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "config.json").write_text(json.dumps(config))
    generator = np.random.default_rng(0)
    shapes = list_tensor_shapes(vocab_size).items()
    tensors = {name: generator.normal(len(shape) == 1, 0.3, shape).astype(dtype) for name, shape in shapes}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return {"encoder": "tiny/smolvlm", "encoder_weights": str(directory), "precision": "float32"}
