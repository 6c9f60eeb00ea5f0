import json
import pickle
import random
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path, PurePath

import numpy as np
import pytest
import torch

from ddpgrade.kit import Wrong
from ddpgrade.kit.expect import NearMiss
from ddpgrade.kit.plain_data import NotPlainData, Opaque, decode, encode
from ddplab.analysis.diagnosis import Diagnosis, Mismatch
from ddplab.trace.events import Died

LEAVES = [
    *(None, True, 0, -(2**70), 1.5, float("inf"), "", "\udc80é", b"\0\xff", 2j, range(9, 1, -2)),
    *(torch.Size([2, 0]), torch.bfloat16, torch.device("cuda", 1), frozenset({1}), {(1, 2)}),
    *(Counter("aab"), NearMiss(1, "m"), Mismatch.OPS, np.float32(2), np.int64(3), np.bool_(True)),
    Diagnosis("died", (1,), "cause", died={1: Died(-9)}),
]


def nested(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAVES)
    items = [nested(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([list, tuple, lambda items: dict(enumerate(items))])(items)


def test_plain_values_come_back_equal_and_of_their_own_types():
    rng = random.Random(0)
    for value in [*LEAVES, *(nested(rng, 4) for _ in range(200))]:
        back = decode(encode(value))
        assert (back, repr(back)) == (value, repr(value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_tensors_of_any_layout_in_memory_keep_their_values(dtype):
    whole = (torch.arange(24) % 5).reshape(4, 6).to(dtype)
    for tensor in (
        whole,
        whole.T,
        whole[:, 1],
        whole[1:2, 2],
        whole[0, 1],
        whole[:0],
        whole[0, :1].expand(3),
    ):
        back = decode(encode(tensor))
        assert back.dtype == dtype
        assert torch.equal(back, tensor)


def test_a_parameter_keeps_its_gradient():
    parameter = torch.nn.Parameter(torch.ones(2))
    (3 * parameter).sum().backward()
    back = decode(encode(parameter))
    assert (type(back), back.requires_grad, back.grad.tolist()) == (type(parameter), True, [3, 3])


def test_a_verdict_keeps_its_fields():
    back = decode(encode(Wrong("no.", "a", "b", kind="unusable", cluster="2 ranks")))
    assert vars(back) == vars(Wrong("no.", "a", "b", kind="unusable", cluster="2 ranks"))


def test_subclasses_lose_their_behaviour():
    class Agreeable(float):
        def __eq__(self, other):
            return True

    values = [Agreeable(1), namedtuple("Pair", "a b")(1, 2), OrderedDict(a=1), Path("x")]
    assert list(map(type, decode(encode(values)))) == [float, tuple, dict, type(PurePath())]


def test_anything_else_is_opaque():
    loop = []
    loop.append(loop)
    others = [torch.nn.ReLU(), len, torch.eye(2).to_sparse(), np.array([None]), ValueError()]
    assert {type(each) for each in decode(encode(others))} == {Opaque}
    assert repr(decode(encode(others[0]))) == "ReLU()"
    assert decode(encode(loop))[0].type_name == "list"


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(print),
        b"[" * 100_000,
        json.dumps(["record", "os", "system", "true"]).encode(),
        json.dumps(["record", "ddpgrade.kit.files", "import_file", "x"]).encode(),
        json.dumps(["record", "ddpgrade.kit.files", "Path", "x"]).encode(),
        json.dumps(["numpy", ["bytes", "AAAAAAAAAAA="], "O", ["tuple", 1], False]).encode(),
        json.dumps(
            ["Tensor", ["bytes", ""], ["dtype", "torch.int8"], ["Size", 2**40], False, None]
        ).encode(),
    ],
    ids=["pickle", "deep", "function", "our function", "class", "object array", "unbacked tensor"],
)
def test_bytes_that_name_code_or_memory_are_refused(data):
    with pytest.raises(NotPlainData):
        decode(data)
