"""Small colour models with the heads and inputs that people export. Their first class is a red patch."""

import io

import numpy as np
from PIL import Image

SIDE = 32
CONFIG = 'classes = ["red", "green", "blue"]\n'


def create_patched_image(top, left, colour=(255, 0, 0), side=SIDE):
    """Dark noise with a patch of a quarter of the side."""
    image = np.random.default_rng(top * 100 + left).integers(0, 30, (side, side, 3), np.uint8)
    image[top : top + side // 4, left : left + side // 4] = colour
    return image


def encode_image(image, image_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, image_format)
    return buffer.getvalue()


def locate_peak(pixel_map):
    """The centroid of the values above half the maximum, as fractions of the image's height and width."""
    values = np.reshape(pixel_map.values, (pixel_map.height, pixel_map.width))
    return (np.argwhere(values > values.max() / 2).mean(axis=0) + 0.5) / values.shape


def _build_networks(tf):
    """From pixels between 0 and 1 to logits. Each class's logit rises with its colour's bright pixels."""
    colours = np.tile(np.eye(3, dtype=np.float32), 2)  # Six features, two for each colour.
    head = colours.T * 30

    def compute_features(x, size=4, stride=4):
        kernel = np.broadcast_to(colours / size**2, (size, size, 3, 6))
        return tf.nn.relu(tf.nn.conv2d(x, kernel, stride, "VALID") - 0.15)

    def pool_features(x, **window):
        return tf.reduce_mean(compute_features(x, **window), (1, 2))

    def apply_prelu_head(x):
        pre_activations = pool_features(x) @ np.eye(6, dtype=np.float32) - 0.01
        return (
            tf.nn.relu(pre_activations)
            - np.linspace(0.1, 0.3, 6, dtype=np.float32) * tf.nn.relu(-pre_activations)
        ) @ head

    def apply_class_token_head(x):
        tokens = tf.reshape(compute_features(x), [-1, 64, 6])
        tokens = tf.concat([tf.zeros_like(tokens[:, :1]), tokens], 1)
        for _ in range(2):
            tokens += tf.nn.softmax(tf.matmul(tokens, tokens, transpose_b=True)) @ tokens
        return tokens[:, 0] @ head

    def apply_quantized_output(x):
        """Logits in steps of 1/8, through integer ops that have no gradient."""
        return tf.quantization.dequantize(
            *tf.quantization.quantize(pool_features(x) @ head, 0, 32, tf.quint8)
        )

    return {
        "quantized": apply_quantized_output,
        "zero_gradient": lambda x: tf.sign(pool_features(x) - 0.02) @ head / 30,
        "xla": lambda x: _call_xla_module(tf, x),
        "pooled": lambda x: pool_features(x) @ head,
        "conv_head": lambda x: tf.reshape(
            tf.nn.conv2d(tf.reshape(pool_features(x), [-1, 1, 1, 6]), head[None, None], 1, "SAME"), [-1, 3]
        ),
        "pooling_last": lambda x: tf.reduce_mean(
            tf.nn.conv2d(compute_features(x), head[None, None], 1, "SAME") + np.float32([0, 0.1, 0.2]), (1, 2)
        ),
        "prelu": apply_prelu_head,
        "class_token": apply_class_token_head,
        "wide_window": lambda x: pool_features(x, size=11, stride=2) @ head,
        "cropped": lambda x: pool_features(x[:, :20, 12:, :]) @ head,
        "mlp": lambda x: (
            tf.nn.relu(tf.reshape(x, [-1, SIDE * SIDE * 3]) @ np.tile(colours / 1024, (SIDE * SIDE, 1)))
            @ head
        ),
        "linear": lambda x: (
            tf.reshape(x, [-1, SIDE * SIDE * 3]) @ np.tile(np.eye(3, dtype=np.float32) / 16, (SIDE * SIDE, 1))
        ),
    }


def _call_xla_module(tf, pixels):
    """One opaque op with a dynamic batch size, as JAX exports: each colour's sum of squares."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    image_type = f"tensor<?x{SIDE}x{SIDE}x3xf32>"
    source = f"""module @model attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func public @main(%image: {image_type}) -> tensor<?x3xf32> {{
        %zero = stablehlo.constant dense<0.0> : tensor<f32>
        %squares = stablehlo.multiply %image, %image : {image_type}
        %sums = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [1, 2]
          : ({image_type}, tensor<f32>) -> tensor<?x3xf32>
        return %sums : tensor<?x3xf32>
      }}
    }}"""
    module = stablehlo.serialize_portable_artifact_str(source, stablehlo.get_minimum_version())
    (sums,) = xla.call_module(
        [pixels], version=9, module=module, Tout=[tf.float32], Sout=[(None, 3)], platforms=["CPU"]
    )
    return sums / 16


def write_photo_model(model_directory, network="pooled", takes="pixels", config=CONFIG):
    """`takes` is pixels, files, or one_file: a scalar that the graph decodes into BGR between -1 and 1."""
    import tensorflow as tf

    def decode_file(file):
        return tf.image.resize(tf.io.decode_jpeg(file, channels=3), (SIDE, SIDE), "area")

    @tf.function(autograph=False)
    def classify_images(images):
        if takes == "files":
            images = tf.map_fn(decode_file, images, fn_output_signature=tf.float32)
        elif takes == "one_file":
            images = (tf.expand_dims(decode_file(images)[..., ::-1] / 127.5 - 1, 0)[..., ::-1] + 1) * 127.5
        return {"scores": tf.nn.softmax(_build_networks(tf)[network](images / 255))}

    shape = {"pixels": [None, SIDE, SIDE, 3], "files": [None], "one_file": []}[takes]
    spec = tf.TensorSpec(shape, tf.float32 if takes == "pixels" else tf.string, "image")
    tf.saved_model.save(tf.Module(), str(model_directory / "1"), classify_images.get_concrete_function(spec))
    (model_directory / "whyserve.toml").write_text(
        config + "[image]\npixels = [0, 255]\n" * (takes == "pixels")
    )
    return model_directory / "1"
