"""Models that compile when they must: from a cache, and for their first inputs if need be.

This is what `graphkiln.backend` and `graphkiln.onnxruntime` run. A model that is found in the cache
imports neither onnx nor the compiler.
"""
