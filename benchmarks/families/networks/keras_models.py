"""The Keras networks. Each takes its input, and gives its output."""

from typing import Any

import keras
from keras import layers

from benchmarks.families.cases import TABLE_ROWS, WORDS


def _classifier(application: Any, image: Any) -> Any:
    body = application(weights=None, include_top=False, input_tensor=image, pooling="avg")
    return layers.Dense(1000)(body.output)


def mobilenetv3(image: Any) -> Any:
    return _classifier(keras.applications.MobileNetV3Large, image)


def inceptionv3(image: Any) -> Any:
    return _classifier(keras.applications.InceptionV3, image)


def separable_unet(image: Any) -> Any:
    """Separable convolutions and pools on the way down, and transposed ones on the way up."""

    def normalised(x: Any) -> Any:
        return layers.ReLU()(layers.BatchNormalization()(x))

    x, skips = normalised(layers.Conv2D(32, 3, padding="same")(image)), []
    for width in (64, 128, 256):
        for _ in range(2):
            x = normalised(layers.SeparableConv2D(width, 3, padding="same")(x))
        skips.append(x)
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
    for width in (128, 64, 32):
        x = normalised(layers.Conv2DTranspose(width, 3, 2, padding="same")(x))
        x = layers.Concatenate()([x, skips.pop()])
        x = normalised(layers.SeparableConv2D(width, 3, padding="same")(x))
    return layers.Conv2D(3, 3, padding="same", activation="softmax")(x)


def deepfm(ids: Any) -> Any:
    """A factorisation machine beside a perceptron, over the same embeddings."""
    ops, fields = keras.ops, layers.Embedding(TABLE_ROWS, 16)(ids)
    linear = ops.sum(layers.Embedding(TABLE_ROWS, 1)(ids), 1)
    pairs = ops.square(ops.sum(fields, 1)) - ops.sum(ops.square(fields), 1)
    deep = layers.Flatten()(fields)
    for _ in range(3):
        deep = layers.Dense(400, "relu")(deep)
    return ops.sigmoid(linear + ops.sum(pairs, 1, keepdims=True) / 2 + layers.Dense(1)(deep))


def gru_tagger(tokens: Any) -> Any:
    x = layers.Conv1D(128, 5, padding="same", activation="relu")(
        layers.Embedding(WORDS, 128)(tokens)
    )
    for _ in range(2):
        x = layers.Bidirectional(layers.GRU(128, return_sequences=True))(x)
    return layers.Dense(32)(x)
