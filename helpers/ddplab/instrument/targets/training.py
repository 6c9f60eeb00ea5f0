"""What is patched to watch forward passes, backward passes and steps."""

DDP = "torch.nn.parallel:DistributedDataParallel"

SIGNATURES = {
    f"{DDP}.__init__": "self, module, device_ids, output_device, ...",
    "torch.nn:Module.__call__": "self, *args, **kwargs",
    "torch.nn:Module.load_state_dict": "self, state_dict, ...",
    "torch.optim:Optimizer.__init__": "self, params, defaults",
    "torch.autograd:_engine_run_backward": "t_outputs, *args, **kwargs",
}
