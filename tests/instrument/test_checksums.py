import torch

from ddplab.instrument.checksums import ParameterSum


def test_a_parameters_sum_follows_it_when_it_changes_or_moves():
    parameter = torch.nn.Parameter(torch.ones(3))
    checksum = ParameterSum(parameter)
    sums = [checksum()]
    for change in (
        lambda: parameter.data.add_(1),
        lambda: setattr(parameter, "data", torch.full((3,), 0.3)),
        lambda: setattr(parameter, "data", parameter.data.double()),
    ):
        change()
        sums.append(checksum())
        assert sums[-1] == ParameterSum(torch.nn.Parameter(parameter.detach().clone()))()
    assert len(set(sums)) == 4
