"""What is patched to watch the data that a rank reads and writes, and its tensors in flight."""

LOADER = "torch.utils.data.dataloader"
LOADER_ITERATOR = f"{LOADER}:_BaseDataLoaderIter"
NEXT_INDEX = f"{LOADER_ITERATOR}._next_index"
NEXT_DATA = tuple(
    f"{LOADER}:_{kind}DataLoaderIter._next_data" for kind in ("SingleProcess", "MultiProcessing")
)
WORK = "torch.distributed:Work"
# Besides `wait`, the methods after which a program may know that a call is over.
OTHER_WAITS = ("get_future", "get_future_result", "synchronize", "block_current_stream")

SIGNATURES = {
    f"{LOADER}:DataLoader.__iter__": "self",
    f"{LOADER_ITERATOR}.__init__": "self, loader",
    NEXT_INDEX: "self",
    **dict.fromkeys(NEXT_DATA, "self"),
    "torch.utils.data:DistributedSampler.__iter__": "self",
    "torch:save": "obj, f, ...",
    "torch.serialization:save": "obj, f, ...",
    **{f"{WORK}.{name}": "self" for name in (*OTHER_WAITS, "is_completed")},
}
