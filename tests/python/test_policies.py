"""Tests policies, which choose a codec for each tensor."""

import pickle

import numpy as np
import pytest
import torch

import thinwire as tw
from ranks import in_threads, normal
from thinwire.policy import TensorInfo, by_role, by_size, choose, observe, per_tensor


def chosen_codec(policy, shape=(4,), **fields):
    return choose(policy, TensorInfo(shape, **fields)).name


def test_by_size_chooses_by_the_number_of_values():
    policy = by_size(12, small="fp16", large="int8")
    assert [chosen_codec(policy, shape) for shape in [(11,), (3, 4), (0, 99)]] == [
        "fp16",
        "int8",
        "fp16",
    ]
    assert chosen_codec(by_size(1, "none", "int8"), ()) == "int8"


def test_by_role_chooses_by_role_and_has_a_fallback():
    policy = by_role(parameter="fp16", gradient="int8")
    roles = ["parameter", "gradient", "optimizer", "unspecified"]
    assert [chosen_codec(policy, role=role) for role in roles] == ["fp16", "int8", "none", "none"]
    assert chosen_codec(by_role(otherwise="bf16"), role="activation") == "bf16"


def test_per_tensor_chooses_by_name_pattern_or_position():
    policy = per_tensor({"*.bias": "none", "head.*": "int8", "head.bias": "fp16", 7: "bf16"})
    keys = ["a.b.bias", "head.weight", "head.bias"]
    assert [chosen_codec(policy, key=key) for key in keys] == ["none", "int8", "fp16"]
    assert chosen_codec(policy, key="a.bias", position=7) == "bf16"
    assert chosen_codec(per_tensor(["fp16", "int4"]), key="w", position=1) == "int4"
    assert chosen_codec(per_tensor({}, otherwise="int4")) == "int4"
    for missing in (policy, per_tensor([])):
        with pytest.raises(ValueError, match="no codec for tensor 'w'"):
            chosen_codec(missing, key="w")


def test_policies_nest_and_pickle():
    policy = by_role(gradient=by_size(1000, "fp16", per_tensor({"emb*": "topk", "*": "uniform8"})))
    assert pickle.loads(pickle.dumps(policy)) == policy
    assert chosen_codec(policy, (999,), role="gradient") == "fp16"
    assert chosen_codec(policy, (1000,), role="gradient") == "uniform8"
    assert chosen_codec(policy, (1000,), role="gradient", key="embedding") == "topk"


def test_a_policy_is_accepted_wherever_a_codec_is():
    seen = []
    policy = observe(
        lambda info: by_size(100, "none", "fp16" if info.role == "gradient" else "uniform8"),
        lambda info, codec: seen.append((info, codec.name)),
    )
    x = torch.from_numpy(normal((10, 30), 0)).requires_grad_()
    assert tw.encoded_size(x, policy) == len(tw.encode(x, "uniform8"))
    assert tw.hivemind.encoded_size(x, policy) == len(tw.hivemind.dumps(x, "uniform8"))
    assert not seen
    assert tw.encode(x, policy, key="w", role="gradient") == tw.encode(x, "fp16")
    assert tw.Encoder(policy).encode(x[0]) == tw.encode(x[0], "none")
    assert tw.hivemind.dumps(x, policy, role="gradient") == tw.hivemind.dumps(x, "fp16")
    assert [codec for _, codec in seen] == ["fp16", "none", "fp16"]
    assert seen[0][0] == TensorInfo((10, 30), "float32", "w", None, "gradient", requires_grad=True)
    assert seen[1][0].key == 0


def test_a_lone_tensor_has_a_position_only_if_it_has_no_name():
    policy, x = per_tensor({0: "sign", 1: "fp16", "head.*": "none"}), normal(9, 0)
    for key, codec in [(None, "sign"), (1, "fp16"), ("head.weight", "none")]:
        assert tw.encode(x, policy, key=key) == tw.encode(x, codec)


def test_observers_see_the_codec_that_is_really_used():
    seen = []
    policy = observe("none", lambda info, codec: seen.append((info.dtype, info.shape, codec.name)))
    tw.hivemind.dumps(np.ones(3, np.complex64), policy)
    tw.encode(np.arange(3), observe("sign", policy.observer))
    assert seen == [("complex64", (3,), "none"), ("int64", (3,), "none")]


def test_a_policy_in_a_collective_equals_the_codec_that_it_chooses():
    def run(codec, reply):
        def body(group):
            x, label = normal(3000, group.rank), {"key": "w", "role": "parameter"}
            return np.vstack(
                [
                    group.all_reduce(x.copy(), codec=codec, reply_codec=reply, **label),
                    group.broadcast(x.copy(), 1, codec, **label),
                    group.all_gather(x, codec, **label),
                ]
            )

        return in_threads(3, body)

    by_policy = run(by_role(parameter="int4"), per_tensor({"w": "int8"}))
    np.testing.assert_array_equal(by_policy, run("int4", "int8"))


def test_ranks_that_choose_different_codecs_get_a_mismatch():
    def body(group):
        group.all_reduce(normal(9, 0), codec=lambda info: ["int4", "int8"][group.rank])

    with pytest.raises(tw.MismatchError, match=r"int[48].*int[48]"):
        in_threads(2, body)


def test_a_policy_that_raises_leaves_the_group_usable():
    def body(group):
        with pytest.raises(ZeroDivisionError):
            group.all_reduce(np.ones(1), codec=lambda info: 1 / 0)
        return group.all_reduce(np.ones(1))

    assert in_threads(2, body) == [2, 2]


def self_returning_policy(info):
    return self_returning_policy


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: by_size(10, "int9", "none"), ValueError, "did you mean"),
        (lambda: by_size("none", "int8", 10), TypeError, "integer"),
        (lambda: by_role(gradients="int8"), ValueError, "did you mean 'gradient'"),
        (lambda: per_tensor("int8"), TypeError, "a list or a map"),
        (lambda: per_tensor({1.5: "int8"}), TypeError, "a name, a pattern or a position"),
        (lambda: observe("int8", None), TypeError, "function"),
        (lambda: chosen_codec(lambda info: None), TypeError, "not NoneType"),
        (lambda: chosen_codec(self_returning_policy), ValueError, "no codec after"),
        (lambda: tw.encode(normal(1, 0), "int8", role="grad"), ValueError, "'gradient'"),
    ],
)
def test_invalid_policies_are_refused(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_ratio_estimates():
    ratios = [tw.Codec(name).ratio() for name in ("none", "meanstd16", "uniform8", "sign")]
    assert ratios == [1, 1 / 2, 1 / 4, 1 / 32]
    assert [tw.Codec("int8").ratio(dtype) for dtype in ("bfloat16", "int64")] == [1 / 2, 1]
