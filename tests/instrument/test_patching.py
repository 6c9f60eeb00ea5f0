"""A PyTorch in which something that ddplab patches has another name or another signature."""

import ast
import contextlib
import inspect
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ddpgrade
import ddplab
from ddplab.instrument import patching, targets
from ddplab.instrument.patching import UnsupportedTorch, find
from ddplab.instrument.targets import SIGNATURES
from tests.instrument.dry_runs import dry_run


def apply(target):
    if target.startswith("torch:ops."):
        patching.patch_operator(
            ".".join(target.split(".")[1:3]), None, lambda *_: pytest.fail(target)
        )
    else:
        patching.patch(target, lambda original: pytest.fail(target))


@pytest.fixture
def pretend(monkeypatch):
    """Makes one target resolve to `value`, or to nothing. Compiled classes can't be edited."""
    resolve = patching.pkgutil.resolve_name

    def pretend(target, value):
        def resolved(name):
            return resolve(name) if name != target else value or resolve(f"{name}_renamed")

        monkeypatch.setattr(patching, "pkgutil", SimpleNamespace(resolve_name=resolved))

    return pretend


def with_parameters(original, names):
    """Something of the same kind as `original` that takes these parameters."""
    if hasattr(original, "_schema"):
        arguments = ", ".join(f"int {name}" for name in names)
        return SimpleNamespace(_schema=torch._C.parse_schema(f"c10d::op({arguments}) -> ()"))
    if inspect.isfunction(original):
        return eval(f"lambda {', '.join(names)}: None")
    return SimpleNamespace(__doc__=f"\nf({', '.join(names)}) -> Tensor\n\nMore, words.")


def test_a_launch_applies_exactly_the_listed_patches():
    def applied():
        from ddplab.instrument import elastic
        from ddplab.instrument.patching import applied

        elastic.replace_rank_start(print)  # these two are for torchrun's agents only
        elastic.speed_up_rendezvous(1)
        return sorted(applied)

    only_for_checks = targets.checks.SIGNATURES.keys() - targets.gpus.SIGNATURES.keys()
    only_at_times = targets.communication.FOR_OUTLINE | targets.launching.FOR_APPLE_GPU
    expected = sorted(SIGNATURES.keys() - only_for_checks - only_at_times.keys())
    link = ddplab.Link(0, 1e9)
    (in_function,) = ddplab.launch(applied, world_size=1, simulated_gpus=1, link=link).results
    (in_script,) = dry_run(applied, world_size=1).results
    assert sorted({*in_function, *in_script} - targets.launching.FOR_APPLE_GPU.keys()) == expected


def test_a_patch_for_a_block_is_undone_however_the_block_ends():
    def run():
        original = torch.Future.wait
        with contextlib.suppress(KeyError), patching.patched("torch:Future.wait", lambda _: print):
            inside = torch.Future.wait
            raise KeyError
        return inside is print, torch.Future.wait is original

    assert ddplab.launch(run, world_size=1).results == [(True, True)]


def test_whatever_is_patched_for_a_block_gets_back_the_very_object():
    def run():
        changed = []
        for target in SIGNATURES.keys() - targets.gpus.SIGNATURES.keys():
            if not target.startswith("torch:ops."):
                owner, name = patching._place(target)
                before = inspect.getattr_static(owner, name)
                for _ in range(2):
                    with patching.patched(target, lambda _: print):
                        pass
                changed += [target] * (inspect.getattr_static(owner, name) is not before)
        return changed

    assert ddplab.launch(run, world_size=1).results == [[]]


def test_every_patch_fails_on_a_changed_name(pretend):
    for target in SIGNATURES:
        pretend(target, None)
        with pytest.raises(UnsupportedTorch, match="doesn't have") as raised:
            apply(target)
        assert f"needs {target.replace(':', '.')}," in str(raised.value)


def test_every_patch_fails_on_a_changed_signature(pretend):
    ignore_arguments = {target for target in SIGNATURES if SIGNATURES[target] == "..."}
    unreadable = {"torch:device", "torch.distributed:init_process_group"}
    gpus = targets.gpus
    unreadable |= {*gpus.UNREADABLE, *targets.launching.FOR_APPLE_GPU}
    assert ignore_arguments <= {
        *gpus.NEED_A_REAL_GPU,
        *gpus.NOT_SIMULATED,
        *gpus.DO_NOTHING,
        *unreadable,
    }
    for target in SIGNATURES.keys() - ignore_arguments:
        original = find(target)
        names = [name for name in SIGNATURES[target].split(", ") if name not in ("", "...")]
        pretend(target, same := with_parameters(original, names))
        assert patching._checked(target) is same

        changes = [["inserted", *names]]
        changes += [[*names[:-1], f"{names[-1]}_renamed"], names[:-1]] if names else []
        for changed in changes:
            pretend(target, with_parameters(original, changed))
            with pytest.raises(UnsupportedTorch) as raised:
                apply(target)
            assert f"needs {target.replace(':', '.')}(" in str(raised.value)
            assert f"takes ({', '.join(changed)})" in str(raised.value)


def test_a_new_last_parameter_is_accepted_only_where_the_patch_passes_it_on(pretend):
    pretend("torch:load", later := lambda f, map_location, added: None)
    assert patching._checked("torch:load") is later
    pretend("torch.cuda:set_device", lambda device, added: None)
    with pytest.raises(UnsupportedTorch):
        apply("torch.cuda:set_device")


PATCHERS = ("setattr", "vars", "patch.object", "mock.patch.object")


def assignments_to_torch(source):
    """The lines that assign to an attribute of something that was imported from torch."""
    tree, imported = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).partition(".")[0] == "torch":
                    imported.add(alias.asname or alias.name.partition(".")[0])
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in PATCHERS:
            owner = node.args[0]
        else:
            continue
        if ast.unparse(owner).partition(".")[0] in imported:
            yield ast.unparse(node)


def test_no_module_patches_torch_by_hand():
    sample = "import torch\nfrom torch import nn\nnn.Module.to = f\nsetattr(torch, 'load', f)"
    assert len(list(assignments_to_torch(sample))) == 2
    files = [file for each in (ddplab, ddpgrade) for file in Path(each.__path__[0]).rglob("*.py")]
    found = [line for file in files for line in assignments_to_torch(file.read_text())]
    assert found == ["dist.group.WORLD"]  # PyTorch's own setter, by which a loader worker leaves


HELPER = "torch.distributed.distributed_c10d._new_process_group_helper"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_method", "change", "name"),
    [
        ("fork", "del {}", "torch._C._current_graph_task_id"),  # needed at import
        ("spawn", "del {}", "torch.nn.parallel.DistributedDataParallel._pre_forward"),
        ("fork", "del {}", HELPER),  # patched in a rank
        ("fork", "{} = lambda options: None", HELPER),
    ],
)
def test_the_launch_names_what_changed_and_what_to_install(start_method, change, name, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif sys.flags.safe_path:\n    import torch\n    {change.format(name)}\n"
    )
    code = (
        "from ddplab import launch\n"
        f"try: launch(print, world_size=1, start_method={start_method!r})\n"
        "except RuntimeError as error: print(error)"
    )
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert f"ddplab needs {name}" in done.stdout
    assert f"torch {torch.__version__}" in done.stdout and 'pip install "torch==' in done.stdout
