"""What the fork server and a spare rank load ahead, so that a launch needn't wait for it."""

import contextlib
import gc
import importlib
import sys


def preload(*modules: str) -> None:
    # A collection would write to every object, and so unshare the pages that ranks inherit.
    gc.disable()
    from ddplab.instrument import patching, targets, torch_private

    for module in modules:
        importlib.import_module(module)
    for module in torch_private.LAZY_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for watched in (targets.communication, targets.training, targets.data):
        patching.check_ahead(watched.SIGNATURES)
    # Each rank empties it, and freeing inherited entries would take a tenth of a launch.
    sys.path_importer_cache.clear()
    gc.freeze()
    gc.enable()
