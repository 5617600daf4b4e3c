"""Keras' networks with seeded weights, and the three forms in which one is saved."""

from pathlib import Path
from typing import Any

import numpy as np

NETWORKS = ("ResNet50", "MobileNetV2", "EfficientNetB0", "InceptionV3", "LSTM")
_CALIBRATION_BATCH = 4
_WORDS, _TOKENS = 10_000, 128


def sample(model: Any, batch: int = 1, seed: int = 0) -> np.ndarray:
    (given,), random = model.inputs, np.random.default_rng(seed)
    if given.dtype == "int32":
        return random.integers(0, _WORDS, (batch, *given.shape[1:]), np.int32)
    return random.standard_normal((batch, *given.shape[1:]), np.float32)


def calibrate(model: Any, example: np.ndarray, shift: float = 0) -> None:
    """Seed and fit the batch norms. Without that, a seeded network's output ignores its input."""
    from keras import layers

    random = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, layers.Rescaling):
            layer.scale = 1.0
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(random.normal(shift, 0.1, layer.beta.shape))
            if layer.scale:
                layer.gamma.assign(random.uniform(0.5, 1, layer.gamma.shape))
    model(example, training=True)


def network(name: str) -> Any:
    """It gives logits."""
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    if name == "LSTM":
        stack = [layers.LSTM(256, return_sequences=True), layers.LSTM(256), layers.Dense(10)]
        tokens = keras.Input((_TOKENS,), dtype="int32", name="x")
        return keras.Sequential([tokens, layers.Embedding(_WORDS, 128, "normal"), *stack])
    side = 299 if name == "InceptionV3" else 224
    image, build = keras.Input((side, side, 3), name="x"), getattr(keras.applications, name)
    model = build(weights=None, input_tensor=image, classifier_activation=None)
    calibrate(model, sample(model, _CALIBRATION_BATCH, seed=1))
    return model


def save(model: Any, path: Path) -> Path:
    """As a frozen graph (.pb), a .keras file, or else a SavedModel."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    if path.suffix == ".keras":
        model.save(path)
    elif path.suffix == ".pb":
        specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
        concrete = tf.function(lambda x: model(x)).get_concrete_function(*specs)
        frozen = convert_variables_to_constants_v2(concrete)
        path.write_bytes(frozen.graph.as_graph_def().SerializeToString())
    else:
        model.export(path, verbose=False)
    return path
