"""The list of everything in PyTorch that ddplab patches, each with its signature.

A target is named as "module:attribute". A signature is the parameters' names, and a last "..."
stands for any more, which the patch ignores.
"""

from ddplab.instrument.targets import checks, communication, data, gpus, launching, training

SIGNATURES = {
    **communication.SIGNATURES,
    **launching.SIGNATURES,
    **training.SIGNATURES,
    **data.SIGNATURES,
    **gpus.SIGNATURES,
    **checks.SIGNATURES,
}
