"""What only the course's checks patch, to hold a result back or to notice a wait."""

SIGNATURES = {
    **{
        f"torch.distributed:ProcessGroup.{method}": "self, tensors, ..."
        for method in ("allreduce_coalesced", "broadcast", "send", "recv")
    },
    "torch.distributed:ProcessGroup.recv_anysource": "self, arg0, arg1",
    "torch:Future.wait": "self",
    "torch.distributed:init_process_group": "...",  # its decorators hide its signature
}
