"""Small random Hugging Face checkpoints, and their own predictions, for a process without TensorFlow."""

import json
import pkgutil
from pathlib import Path

from whyserve_server.errors import ServiceError

CORPUS = [
    "What a good film, and how well the people in it play their parts",
    "It was NOT worth the time: bad, awful, boring, terrible",
    "Who won the game in the city last year and how much did it cost?",
]
_TEXT_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "initializer_range": 0.3,
}
_TEXT_MODELS = {
    "Roberta": {"max_position_embeddings": 42, "type_vocab_size": 1},
    "ModernBert": {
        "num_hidden_layers": 2,
        "local_attention": 8,
        "max_position_embeddings": 2048,
        "problem_type": "multi_label_classification",
    },
    "DebertaV2": {
        "max_position_embeddings": 48,
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 16,
        "type_vocab_size": 2,
        "id2label": {0: "relevant"},
    },
}
# Name: (model options, processor class, processor options).
_IMAGE_MODELS = {
    "ConvNext": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 1.0},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "resample": 3},
    ),
    "Swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
        "ViTImageProcessor",
        {"size": {"height": 32, "width": 32}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1]},
    ),
    "MobileNetV2": (
        {"depth_multiplier": 0.25, "finegrained_output": False},
        "MobileNetV2ImageProcessor",
        {"size": {"shortest_edge": 40}, "crop_size": {"height": 33, "width": 33}},
    ),
}
_CLASSES = {"id2label": {0: "cat", 1: 'a "dog"', 2: "héron"}}


def call_target(target, arguments):
    """Return (result, error) of a target of `run_in_subprocess`. A `ServiceError` cannot be unpickled."""
    try:
        result = pkgutil.resolve_name(target)(lambda *_: None, **json.loads(json.dumps(arguments)))
    except ServiceError as error:
        return None, (error.class_name, error.reason, error.message)
    return json.loads(json.dumps(result)), None


def _prepare_torch():
    from whyserve_server.importing.sources.hugging_face.pytorch.main import restrict_process

    restrict_process()
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    return torch, transformers


def save_text_checkpoint(directory, name, *, head="trained", dtype="float32", max_shard_size="1GB"):
    """`head` is "trained", "initial" or "missing"."""
    torch, transformers = _prepare_torch()
    tokenizer_class = transformers.RobertaTokenizer if name == "Roberta" else transformers.BertTokenizer
    tokenizer = tokenizer_class().train_new_from_iterator(CORPUS, 300, show_progress=False)
    tokenizer.save_pretrained(directory)
    special_ids = {f"{role}_token_id": tokenizer.sep_token_id for role in ("bos", "eos", "cls", "sep")}
    options = _TEXT_SIZES | _CLASSES | special_ids | _TEXT_MODELS[name]
    config = getattr(transformers, f"{name}Config")(
        vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **options
    )
    model = getattr(transformers, f"{name}ForSequenceClassification")(config)
    _randomize_biases(model if head == "trained" else model.base_model)
    weights = {
        key: value.to(getattr(torch, dtype))
        for key, value in model.state_dict().items()
        if head != "missing" or not key.startswith("classifier")
    }
    model.save_pretrained(directory, state_dict=weights, max_shard_size=max_shard_size)


def save_image_checkpoint(directory, name):
    torch, transformers = _prepare_torch()
    if name == "timm":
        import timm

        model_options = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8], "zero_init_last": False}
        data_config = {"input_size": (3, 32, 32), "crop_pct": 0.9}
        model = timm.create_model(
            "resnet18", num_classes=3, pretrained_cfg_overlay=data_config, **model_options
        )
        labels = {"label_names": list(_CLASSES["id2label"].values())}
        timm.models.save_for_hf(model, directory, labels, model_options, safe_serialization=True)
        return
    options, processor_class, processor_options = _IMAGE_MODELS[name]
    config = getattr(transformers, f"{name}Config")(initializer_range=0.1, **_CLASSES, **options)
    model = getattr(transformers, f"{name}ForImageClassification")(config)
    _randomize_biases(model)
    for (
        module
    ) in model.modules():  # Without measured statistics, the input vanishes in a deep random network.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(torch.randn(16, 3, 32, 32))
    model.save_pretrained(directory)
    getattr(transformers, processor_class)(**processor_options).save_pretrained(directory)


def save_siglip_checkpoint(directory):
    _, transformers = _prepare_torch()
    tokenizer = transformers.BertTokenizer().train_new_from_iterator(CORPUS, 300, show_progress=False)
    tokenizer.save_pretrained(directory)
    config = transformers.SiglipConfig(
        text_config=_TEXT_SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 16},
        vision_config=_TEXT_SIZES | {"image_size": 32, "patch_size": 16},
    )
    transformers.SiglipModel(config).save_pretrained(directory)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)


def _randomize_biases(model):
    for name, parameter in model.named_parameters():
        if "bias" in name:
            parameter.normal_(std=0.1)


def predict_with_pipeline(directory, task, inputs, **options):
    """Return the probabilities of `transformers.pipeline`, in class order."""
    torch, transformers = _prepare_torch()
    pipeline = transformers.pipeline(task, str(Path(directory)), dtype=torch.float32)
    labels = list(pipeline.model.config.id2label.values())
    results = pipeline(inputs, top_k=len(labels), **options)
    return [[{score["label"]: score["score"] for score in row}[label] for label in labels] for row in results]


def resize_with_torchvision(cases):
    """Resize each (uint8 [height, width, channels], height, width, Pillow's `resample`)."""
    torch, _ = _prepare_torch()
    from torchvision.transforms.v2.functional import resize

    return [
        resize(torch.from_numpy(levels).permute(2, 0, 1), size, resample).permute(1, 2, 0).numpy()
        for levels, *size, resample in cases
    ]
