"""The watchers of what a program does around its training."""

from ddplab.instrument.data_loops import DataLoopWatcher

WATCHERS = (DataLoopWatcher,)
