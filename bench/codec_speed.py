"""Each codec against memcpy: 64 MiB of fp32, one thread, into a given buffer."""

from functools import partial

import numpy as np

import thinwire as tw
from harness import take_turns, verdict

# The least share of memcpy's rate, and the relative squared error that theory gives.
TARGETS = {
    "fp16": (1.0, None),
    "bf16": (1.0, None),
    "int8": (1.0, None),
    "int4": (1.0, None),
    "eden1": (0.5, 0.57),
    "eden2": (0.5, 0.13),
    "eden3": (0.5, 0.036),
    "eden4": (0.5, 0.0096),
}


def main() -> None:
    tw.set_num_threads(1)
    x = np.random.default_rng(0).standard_normal(2**24, dtype=np.float32)
    y, copy = np.empty_like(x), np.empty_like(x)
    print(f"Codecs on 64 MiB of fp32, one thread, {tw.instruction_set()}")
    for codec, (least, theory) in TARGETS.items():
        data = tw.encode(x, codec, out=np.empty(tw.encoded_size(x, codec), np.uint8))
        samples = take_turns(
            {
                "memcpy": partial(np.copyto, copy, x),
                "encode": partial(tw.encode, x, codec, out=data),
                "decode": partial(tw.decode, data, out=y),
            },
            rounds=40,
        )
        for name, sample in samples.items():
            ratio = samples["memcpy"].median / sample.median
            score = "" if name == "memcpy" else f"{ratio:5.2f} x  {verdict(ratio, least)}"
            rate = x.nbytes / sample.median / 1e9
            print(f"  {codec:6}{name:7}{sample.show()} {rate:5.1f} GB/s {score}")
        error = np.square(y - x).sum(dtype=np.float64) / np.square(x).sum(dtype=np.float64)
        line = f"  {codec:6}{8 * len(data) / len(x):.3f} bits a value, squared error {error:.4g}"
        if theory:
            gap = 100 * abs(error / theory - 1)
            line += f", {gap:.1f}% from {theory}  {verdict(gap, at_most=5)}"
        print(line)


if __name__ == "__main__":
    main()
