"""What is patched to watch the data that a rank reads and writes."""

LOADER_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"

SIGNATURES = {
    f"{LOADER_ITERATOR}.__init__": "self, loader",
    f"{LOADER_ITERATOR}._reset": "self, loader, first_iter",
    f"{LOADER_ITERATOR}._next_index": "self",
    f"{LOADER_ITERATOR}.__next__": "self",
    "torch.utils.data:DistributedSampler.__iter__": "self",
}
