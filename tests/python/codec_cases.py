"""Every blockwise codec with its options, for the tests that run on all codecs."""

import numpy as np

# The relative squared error on standard normal values.
ERRORS = {
    "none": 0,
    "lossless": 0,
    "fp16": 4.3e-8,
    "bf16": 2.8e-6,
    "meanstd16": 4.3e-8,
    "meanstd16:block=64": 4.3e-8,
    "auto": 4.8e-5,
    "int8": 4.8e-5,
    "int8:mode=asymmetric": 4.1e-5,
    "int8:block=16,grid=full,rounding=stochastic": 5e-5,
    "int4": 0.016,
    "int4:block=8192,grid=full": 0.021,
    "int4:mode=asymmetric,grid=full": 0.0107,
    "int4:mode=asymmetric,rounding=stochastic": 0.024,
    "uniform8": 2.5e-4,
    "uniform8:block=4096": 2.1e-4,
    "quantile8": 7.5e-4,
    "blockwise8": 1.7e-4,
    "eden1": 0.57,
    "eden2": 0.13,
    "eden3": 0.036,
    "eden4": 0.0096,
    "sign": 0.404,
    "sign:block=32,scale=mean": 0.353,
    "threshold1": 0.592,
    "threshold1:threshold=0": 0.404,
    "threshold2": 0.45,
    "threshold2:threshold=1": 0.349,
    "topk": 0.915,
    "topk:fraction=0.1,block=256,bits=16": 0.56,
    "topk:fraction=0.25,bits=4": 0.28,
    "topk:fraction=0.03,bits=2": 0.81,
}
CODECS = list(ERRORS)
LOSSY = [codec for codec in CODECS if ERRORS[codec] and codec != "auto"]  # These take +ef.


def residual_of(owner, key=""):
    """Returns the error-feedback residual of a stream of an encoder or a group."""
    return np.frombuffer(owner.state_dict()["streams"][key], np.float32, offset=48)
