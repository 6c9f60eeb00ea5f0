"""What is patched to start ranks and to bring them together."""

RENDEZVOUS = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
SUBPROCESS_HANDLER = (
    "torch.distributed.elastic.multiprocessing.subprocess_handler:SubprocessHandler"
)

CREATE_STORE = "torch.distributed.rendezvous:_create_c10d_store"
SPAWN = "torch.multiprocessing.spawn"

# Only on a Mac, to hide its GPU. They are compiled, and their stand-ins ignore any arguments.
FOR_APPLE_GPU = dict.fromkeys(("torch:_C._get_accelerator", "torch:_C._mps_is_available"), "...")

SIGNATURES = {
    **FOR_APPLE_GPU,
    CREATE_STORE: "hostname, port, rank, world_size, ...",
    # torchrun's agent.
    f"{SUBPROCESS_HANDLER}._popen": "self, args, env",
    f"{RENDEZVOUS}:_delay": "seconds",
    f"{RENDEZVOUS}:_BackendRendezvousStateHolder.__init__": (
        "self, backend, settings, cache_duration"
    ),
    f"{RENDEZVOUS}:get_method_name": "depth",
}
