import importlib.util
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import LaunchError, launch
from ddplab.launcher.serialization import pack_call


def test_gradients_travel_both_ways():
    model = nn.Linear(2, 1)
    model(torch.ones(2)).backward()

    def again(model):
        model(torch.ones(2)).backward()
        return model

    returned = launch(again, model).results[0]
    assert isinstance(returned.weight, nn.Parameter)
    assert returned.weight.grad.tolist() == [[2, 2]]
    assert model.weight.grad.tolist() == [[1, 1]]


def test_tied_and_frozen_parameters_stay_so():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    returned = launch(lambda model: model, model).results[1]
    assert returned[1].weight is returned[0].weight
    assert [p.requires_grad for p in returned.parameters()] == [True, False, True]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6).reshape(2, 3).T,
        torch.ones(1).expand(4),
        torch.ones(2, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.eye(2).to_sparse(),
        torch.ones(2, requires_grad=True) * 2,
    ],
)
def test_tensors_of_any_kind_come_back_equal(tensor):
    torch.testing.assert_close(launch(lambda x: x, tensor, world_size=1).results[0], tensor)


def test_a_view_is_sent_without_its_storage():
    assert len(pack_call(print, (torch.zeros(1_000_000)[:2],)).code) < 2000
    returned = launch(lambda: torch.arange(1_000_000)[5:7]).results[0]
    assert (returned.tolist(), returned.untyped_storage().nbytes()) == ([5, 6], 16)


def test_a_large_result_arrives_whole():
    run = launch(lambda: torch.arange(5_000_000))
    assert all(torch.equal(result, torch.arange(5_000_000)) for result in run.results)


def test_a_returned_wrapper_arrives_as_its_model():
    run = launch(lambda: {"model": DDP(nn.Linear(2, 1))})
    first, second = (result["model"] for result in run.results)
    assert type(first) is nn.Linear
    assert torch.equal(first.weight, second.weight)
    assert ".module was returned" in run.output[0]


def test_a_function_may_use_the_modules_of_torch_that_have_a_class_of_their_own():
    def main():
        torch.backends.cudnn.deterministic = True
        torch.backends.cuda.matmul.allow_tf32 = False
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            total = torch.ones(1) + torch.ops.aten.neg(torch.tensor([3.0]))
        return total.item(), sys.modules["torch"].backends.cudnn.deterministic

    assert launch(main).results == [(-2.0, True)] * 2


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()

    def helper():
        return lock

    class Model:
        def forward(self):
            return helper()

    with pytest.raises(TypeError, match="The variable `lock`, which `helper` uses, can't be sent"):
        launch(lambda model: None, Model())
    with pytest.raises(TypeError, match=r"Argument 2 \(a lock\) can't be sent"):
        launch(print, 1, lock)


def test_what_cannot_be_returned_is_named():
    with pytest.raises(LaunchError, match="the generator that the function returned"):
        launch(lambda: (n for n in range(3)))


@pytest.mark.parametrize("sent", ["function", "module"])
def test_a_module_that_is_not_on_the_path_travels_by_value(sent, tmp_path, monkeypatch):
    name = f"{sent}_off_the_path"  # cloudpickle remembers a module by its name
    file = tmp_path / f"{name}.py"
    file.write_text("class Box:\n    value = 3\n\ndef main():\n    return Box()\n")
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    fn = module.main if sent == "function" else lambda: module.main()
    assert type(launch(fn).results[0]) is module.Box


@pytest.mark.slow
def test_an_unguarded_script_runs_once_beside_files_named_like_our_imports(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "torch.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from ddplab import launch\n"
        "print('top')\n"
        "def fail():\n"
        "    return 1 / (int(os.environ['RANK']) - 1)\n"
        "launch(fail)\n"
    )
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True)
    assert done.stdout == "top\n"
    assert "Rank 1 raised ZeroDivisionError" in done.stderr
    assert "script.py:5  return 1 / (int" in done.stderr
