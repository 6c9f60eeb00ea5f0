"""Telling from its source whether a script starts its own ranks."""

import pytest

from ddplab.launcher.script import Script, plan

WORK = "def setup(): dist.init_process_group()\ndef work(rank): setup()\ndef log(): print()\n"
MP = "import torch.multiprocessing as mp\n" + WORK
EITHER = MP + "work(0) if 'RANK' in os.environ else mp.spawn(work)"


@pytest.mark.parametrize(
    ("source", "world_size", "own_ranks"),
    [
        (MP + "mp.spawn(work)", None, True),
        (MP + "mp.spawn(work)", 4, True),
        (MP + "def demo(fn): mp.spawn(fn)", None, True),
        (MP + "os.environ['RANK'] = '0'\nmp.spawn(work)", 4, True),
        (MP + "def call(rank, fn): fn(rank)\nmp.spawn(call, args=(work,))", None, True),
        (WORK + "from torch.multiprocessing import spawn as go\ngo(work)", None, True),
        (WORK + "import torch\ntorch.multiprocessing.start_processes(work)", None, True),
        (WORK + "context.Process(target=partial(work, 0))", None, True),
        (WORK + "class Rank(mp.Process):\n    def run(self): setup()", None, True),
        ("Trainer(strategy='ddp_spawn')", None, True),
        ("from tools.start import go\ngo()", None, True),
        (EITHER, None, True),
        (EITHER, 2, False),
        ("from tools import start\nos.getenv('LOCAL_RANK')", None, False),
        (MP + "mp.Process(target=log)\nwork(0)", None, False),
        (MP + "mp.spawn(log)\nwork(0)", None, False),
        (MP + "# mp.spawn(work)\nmp.set_start_method('spawn')\npexpect.spawn('ls')", None, False),
        ("def broken(:", None, False),
    ],
)
@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_who_starts_the_ranks(tmp_path, source, world_size, own_ranks, saved):
    folder = tmp_path / "my project"
    (folder / "tools").mkdir(parents=True)
    (folder / "tools" / "start.py").write_text("from .inner import go")
    (folder / "tools" / "inner.py").write_text(MP + "def go(): mp.spawn(work)")
    (folder / "train.py").write_text(source, **saved)
    spec, _ = plan(Script(str(folder / "train.py"), world_size=world_size))
    assert spec.own_ranks == own_ranks
    assert spec.world_size == (1 if own_ranks else 2)


def test_each_simulated_gpu_gets_a_rank_by_default():
    spec, notes = plan(Script(__file__, own_ranks=False, simulated_gpus=3, nodes=2))
    assert spec.world_size == 6
    assert "simulated" in notes[0]
