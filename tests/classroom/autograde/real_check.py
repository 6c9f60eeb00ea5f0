"""A lesson with one of the course's own exercises and a question, for tests of the judge."""

SEED, KEY = 48611, "quince"
MEAN = """\
def global_mean(values):
    totals = torch.tensor([values.sum().item(), len(values)], dtype=torch.float64)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()
"""
MASTER = f"""\
# %%
import torch
import torch.distributed as dist

from ddpgrade import check, check_answer


# %% solution="global_mean"
### BEGIN SOLUTION
{MEAN}
### END SOLUTION

# %% test="global_mean_hidden" points=2
### BEGIN HIDDEN TESTS
check("global_mean", global_mean, seed={SEED}, world_sizes=(3,))  # a remark on {SEED}
### END HIDDEN TESTS

# %% test="global_mean_visible" points=1
check("global_mean", global_mean, world_sizes=(2,))

# %% solution="q_fruit"
q_fruit = None
### BEGIN SOLUTION
q_fruit = "{KEY}"
### END SOLUTION

# %% test="q_fruit_test" points=4
check_answer("q_fruit", q_fruit, among=str)
### BEGIN HIDDEN TESTS
check_answer("q_fruit", q_fruit, key="{KEY}")
### END HIDDEN TESTS
"""
RIGHT = {"global_mean": MEAN, "q_fruit": f"q_fruit = {KEY!r}"}


def mean_after(*lines):
    """A right answer that first does something else."""
    head, body = MEAN.split("\n", 1)
    return "\n".join([head, *(f"    {line}" for line in lines), body])
