"""`python -m ddplab.record`, for a torchrun that takes only a script."""

import runpy

runpy.run_module("ddplab.record", run_name="__main__", alter_sys=True)
