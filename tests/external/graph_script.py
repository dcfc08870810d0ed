"""Run by a Python that has TensorFlow: freezes a small detector of coloured rectangles."""

import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

IDS = [1.0, 2.0, 5.0]  # red, green and blue, with a gap as in COCO's map


def freeze(path, shape, also=lambda: None):
    kernel = tf.Variable((2 * tf.eye(3) - 1)[None, None])

    def extent(is_on):
        side = tf.cast(tf.shape(is_on)[1], tf.float32)
        places = tf.range(side)[None, :, None]
        low = tf.reduce_min(tf.where(is_on, places, side), 1)
        return low / side, tf.reduce_max(tf.where(is_on, places + 1, 0.0), 1) / side

    @tf.function(input_signature=[tf.TensorSpec(shape, tf.uint8, name="image_tensor")])
    def detect(pictures):
        also()
        shares = tf.nn.conv2d(tf.cast(pictures, tf.float32) / 255, kernel, 1, "SAME")
        (top, bottom), (left, right) = (extent(tf.reduce_any(shares > 0.5, a)) for a in (2, 1))
        scores = 0.9 * tf.clip_by_value(tf.reduce_max(shares, (1, 2)), 0, 1)
        return (
            tf.identity(tf.stack([top, left, bottom, right], 2), "detection_boxes"),
            tf.identity(scores, "detection_scores"),
            tf.identity(tf.zeros_like(scores) + IDS, "detection_classes"),
            tf.identity(tf.reduce_sum(tf.ones_like(scores), 1), "num_detections"),
        )

    frozen = convert_variables_to_constants_v2(detect.get_concrete_function())
    Path(path).write_bytes(frozen.graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    freeze(Path(sys.argv[1], "frozen_inference_graph.pb"), [None, None, None, 3])
    freeze(Path(sys.argv[1], "fixed.pb"), [2, 200, 400, 3])
    freeze(Path(sys.argv[1], "writing.pb"), [None] * 4, lambda: tf.io.write_file("written", "x"))
