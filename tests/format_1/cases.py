"""The configs of the fixtures, and the computation of the outputs that `expected.json` records."""

from flax import traverse_util

import caption_jax
from caption_jax.encoders.architectures import Architecture
from caption_jax.encoders.resnet import ResNet

CONFIG_NAMES = ("sat_soft", "sat_hard", "sca_cnn", "up_down", "aoanet", "lstm_p", "camera")


class OneBlockResNet(ResNet):
    """SCA-CNN's tail and fine-tuning need encoder weights, and those of ResNet-50 are too large to commit."""

    def get_tail_parameters(self, parameters):
        return {"above_inner1": parameters["layer1.0"]["conv3"], "above_inner2": parameters["layer1.0"]["conv2"]}


ENCODER_NAME = "one_block"
ENCODER = Architecture(OneBlockResNet((1,)), "none", ("stem",), 16, range(16, 17))

_COMMON = {
    "encoder": "pixels",
    "precision": "float32",
    "epochs": 8,
    "patience": 0,
    "batch_size": 8,
    "length_buckets": 1,
    "log_every": 1,
    "optimizer.learning_rate": 0.02,
    "optimizer.warmup_steps": 2,
}
_CAPTIONER = _COMMON | {"meteor": False, "decode.beam": 2, "decode.max_length": 12}
_LSTM = _CAPTIONER | {"model.word_width": 8, "model.state_width": 8}
_ATTENTION = _LSTM | {"model.attention_width": 4}
_PROJECTED = _ATTENTION | {"model.feature_width": 8}
_RESNET = {"encoder": ENCODER_NAME, "encoder_weights": "random"}
_LATER_STAGE = {"epochs": 3, "optimizer.learning_rate": 0.005}
_OBJECTS = {"objects.names": "circle,square,triangle,cross", "objects.word_vectors": "random", "held_out": "cross"}
_CAMERA = {"model.width": 8, "model.heads": 2, "model.views": 2, "model.summary_width": 2, "text_encoder": "words"}

# Case name -> (config name, overrides).
CASES = {
    "sat_soft": ("sat_soft", _PROJECTED),
    "sat_hard": ("sat_hard", _PROJECTED | {"warm_epochs": 2}),
    "sca_cnn": ("sca_cnn", _PROJECTED | _RESNET | {"warm_epochs": 2, "model.channel_width": 2}),
    "up_down": ("up_down", _ATTENTION),
    "aoanet": ("aoanet", _CAPTIONER | {"model.width": 8, "model.heads": 2}),
    "lstm_p": ("lstm_p", _LSTM | _OBJECTS | {"model.max_objects": 4}),
    "camera": ("camera", _COMMON | _CAMERA),
    "self_critical": ("sat_soft", _PROJECTED | _LATER_STAGE | {"stage": "scst", "scst.max_words": 10}),
    "fine_tuned": ("sat_soft", _PROJECTED | _RESNET | _LATER_STAGE | {"stage": "finetune"}),
}


def compute_model_outputs(model_directory, scenes):
    """Return a model's search results, or its captions with their scores, for four validation images."""
    model = caption_jax.load(model_directory)
    images = sorted((scenes / "images").iterdir())[40:44]
    if model.models[0].config.model.name == "camera":
        hits = model.search("a red circle above a blue square", images)
        return [{"image": hit.image.name, "score": hit.score} for hit in hits]
    results = model.describe(images, attention_maps=False)
    return [{"caption": result.caption, "score": result.n_best[0][1]} for result in results]


def resume_run(case_name, run_directory, scenes):
    """Train a run to its end, and return its result and the training metrics of the resumed steps."""
    config_name, overrides = CASES[case_name]
    result = caption_jax.train(config_name, scenes, run_directory, overrides=overrides)
    metrics = [
        {name: value for name, value in entry.items() if name not in ("split", "steps_per_second")}
        for entry in caption_jax.metrics(run_directory)
        if entry["split"] == "train" and entry["step"] > result["resumed_from_step"]
    ]
    return {"result": traverse_util.flatten_dict(result, sep="/"), "metrics": metrics}
