"""The watchers of what a program does around its training."""

from ddplab.instrument.data_loops import DataLoopWatcher
from ddplab.instrument.files import FileWatcher
from ddplab.instrument.graph_collectives import GraphWatcher
from ddplab.instrument.unwaited import UnwaitedWatcher

WATCHERS = (DataLoopWatcher, GraphWatcher, UnwaitedWatcher, FileWatcher)
