"""What is patched to simulate GPUs."""

import torch

CASTS = ("float", "double", "half", "bfloat16")

# Calls that simulated GPUs refuse, whatever their arguments. They don't start CUDA, and so would
# give a made-up answer or an odd error.
NEED_A_REAL_GPU = (
    *(
        f"torch.cuda:{name}"
        for name in torch.cuda.memory.__all__
        if name.islower() and hasattr(torch.cuda, name)
    ),
    "torch.cuda:device.__enter__",
    "torch.cuda:Stream.__new__",
    "torch.cuda:Event.__new__",
    "torch.accelerator:synchronize",
    "torch:Tensor.pin_memory",
    "torch.nn:DataParallel.__init__",
)

SIGNATURES = {
    "torch.cuda:_lazy_init": "",
    "torch.cuda:is_available": "",
    "torch.cuda:device_count": "",
    "torch.cuda:current_device": "",
    "torch.cuda:set_device": "device",
    "torch.accelerator:is_available": "",
    "torch.accelerator:current_accelerator": "check_available",
    "torch.accelerator:device_count": "",
    "torch.accelerator:current_device_index": "",
    "torch.accelerator:set_device_index": "device",
    **dict.fromkeys(("torch:load", "torch.serialization:load"), "f, map_location, ..."),
    "torch:device": "...",  # a compiled class, which states no signature
    "torch:Tensor.to": "*args, **kwargs",
    "torch:Tensor.cuda": "device, ...",
    "torch:Tensor.cpu": "memory_format",
    **{f"torch:Tensor.{name}": "memory_format" for name in CASTS},
    "torch.nn:Module.to": "self, *args, **kwargs",
    "torch.nn:Module.cuda": "self, device",
    "torch.nn:Module.cpu": "self",
    **{f"torch.nn:Module.{name}": "self" for name in CASTS},
    **dict.fromkeys(NEED_A_REAL_GPU, "..."),
}
