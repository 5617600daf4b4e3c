"""Small frozen TensorFlow graphs to damage."""

import numpy as np

from tests.frontends.tensorflow.graphs import build, control_flow, normal, tf


def _classifier(x):
    y = tf.nn.relu6(tf.nn.bias_add(tf.nn.conv2d(x, normal(3, 3, 4, 4), 2, "SAME"), normal(4)))
    return tf.nn.softmax(tf.reduce_mean(y, [1, 2]) @ normal(4, 3))


def _pools(x):
    y = tf.nn.depthwise_conv2d(x, normal(2, 2, 4, 1), [1] * 4, "VALID", dilations=[2, 2])
    return tf.nn.avg_pool2d(tf.nn.max_pool2d(y, 2, 1, "SAME"), 2, 2, "VALID")


def _views(x):
    first, second = tf.split(tf.pad(x, [[0, 0], [1, 1], [0, 2], [0, 0]])[:, ::2, 1:-1], 2, 3)
    y = tf.transpose(tf.concat([tf.tile(first, [1, 1, 1, 2]), second], 3), [0, 3, 1, 2])
    return tf.stack(tf.unstack(tf.reshape(y, [tf.shape(x)[0], 2, -1]), axis=1))


def _indices(x):
    values, places = tf.math.top_k(tf.reshape(x, [-1, 4]), 2)
    chosen = tf.gather(normal(4, 3), places) + tf.one_hot(places, 3)
    return chosen, tf.cumsum(values, 1), tf.where(values > 0), tf.range(3) + tf.fill([3], 7)


def _images(x):
    return tf.nn.depth_to_space(tf.image.resize(x, [5, 9]), 2)


def _control(x):
    rows = tf.scan(lambda total, row: tf.tanh(total + row), x[0])
    return tf.cond(x[0, 0, 0, 0] > 0, lambda: rows * 2, lambda: rows[:1])


def _checks(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 99.0)]):
        return tf.function(lambda y: tf.debugging.check_numerics(y, "not finite"))(x + 1)


def frozen_graphs():
    found = []
    plain = (_classifier, _pools, _views, _indices, _images, _control, _checks)
    for function, version in (*((x, 2) for x in plain), (_control, 1), (_checks, 1)):
        with control_flow(version):
            feeds = {"x": np.zeros((1, 6, 6, 4), np.float32)}
            built = build(lambda x, f=function: {"y": f(x)}, feeds, {"x": [0]})
        found.append(built.graph.as_graph_def().SerializeToString(deterministic=True))
    return found
