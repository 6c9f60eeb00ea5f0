"""Runs a function on the simulated GPUs of `ddplab run`, in forked ranks, which start quickly."""

import os
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

from ddplab.launcher import api


def dry_run(fn, *args, world_size=2, gpus=2, nodes=1):
    execute = api.execute

    def as_script(spec, *rest, **options):
        return execute(replace(spec, is_script=True), *rest, **options)

    with mock.patch.object(api, "execute", as_script):
        options = {"world_size": world_size, "nodes": nodes, "simulated_gpus": gpus}
        return api.launch(fn, *args, init=False, quiet=True, **options)


def join(backend="nccl"):
    """The usual start of a script. Returns this rank's device."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device)
    return device


def placement(run):
    return [found for found in run.findings if found.kind in ("shared-gpu", "wrong-device")]
