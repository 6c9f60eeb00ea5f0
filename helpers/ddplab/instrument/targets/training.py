"""What is patched to watch forward passes, backward passes and steps."""

DDP = "torch.nn.parallel:DistributedDataParallel"

SIGNATURES = {
    f"{DDP}.__init__": "self, module, device_ids, output_device, ...",
    f"{DDP}.forward": "self, *inputs, **kwargs",
    "torch.nn:Module.__call__": "self, *args, **kwargs",
    "torch.autograd:_engine_run_backward": "t_outputs, *args, **kwargs",
}
