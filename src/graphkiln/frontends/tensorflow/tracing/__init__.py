"""Traces TensorFlow's and Keras's own objects. Only this needs TensorFlow."""
