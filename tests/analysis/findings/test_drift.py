import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import launch
from tests.analysis.findings.training import network, only_finding, step, wrapped
from tests.programs import failure, run_case

KIND = "replicas-diverged"


def test_a_bypassed_wrapper_is_found_and_shown(capsys):
    (finding,) = run_case("bypass_wrapper").findings
    assert (finding.kind, finding.ranks) == (KIND, (0, 1))
    assert "after step 1: on rank 1, `weight` and 1 more" in str(finding)
    assert "opt.step()" in str(finding)
    assert "Call the wrapper" in str(finding)
    assert capsys.readouterr().out == f"{finding}\n"


def test_a_wrapper_that_was_thrown_away():
    def main():
        model = network()
        DDP(model)
        step(model, torch.optim.SGD(model.parameters(), lr=0.1))

    assert "after step 1" in only_finding(main, KIND)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_first_step_parameter_and_rank_are_named(dtype):
    def main():
        model = DDP(network().to(dtype))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for number in range(1, 40):
            step(model, optimizer, torch.randn(4, 3, dtype=dtype))
            if number == 23 and dist.get_rank() == 2:
                with torch.no_grad():
                    model.module[2].weight[0, 3] += 1

    text = only_finding(main, KIND, world_size=3)
    assert "after step 23: on rank 2, `2.weight` differed from rank 0's" in text


def test_a_learning_rate_that_differs():
    def main():
        step(*wrapped(lr=0.1 * (1 + dist.get_rank())))

    assert "something local followed" in only_finding(main, KIND)


@pytest.mark.parametrize("steps", [7, 8, 20])
@pytest.mark.parametrize("bypass", [False, True])
def test_drift_that_begins_late_is_dated_exactly_even_in_the_last_step(steps, bypass):
    def main():
        model, optimizer = wrapped()
        for number in range(1, steps + 1):
            if number == 7 and not bypass:
                optimizer.param_groups[0]["lr"] *= 1 + dist.get_rank()
            step(model.module if bypass and number >= 7 else model, optimizer)

    text = only_finding(main, KIND)
    assert "after step 7:" in text
    assert ("Call the wrapper" if bypass else "something local followed") in text


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_update_on_one_rank_only(by_hand):
    def main():
        model, optimizer = wrapped()
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).sum().backward()
            if dist.get_rank() == 0 and by_hand:
                model.module[0].bias.data -= 0.1
            elif dist.get_rank() == 0:
                optimizer.step()

    assert "after step 1:" in only_finding(main, KIND)


def test_weights_loaded_on_one_rank_after_wrapping():
    def main():
        model, optimizer = wrapped()
        if dist.get_rank() == 0:
            model.module.load_state_dict(network().state_dict())
        step(model, optimizer)

    assert "before the first step" in only_finding(main, KIND)


def test_drift_inside_one_subgroup_names_its_ranks():
    def main():
        team = dist.get_rank() // 2
        groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        model, optimizer = wrapped(process_group=groups[team])
        step(model.module if team else model, optimizer)

    assert [finding.ranks for finding in launch(main, world_size=4).findings] == [(2, 3)]


def test_a_failed_run_keeps_its_findings_and_diagnose_false_has_none():
    def main():
        model, optimizer = wrapped()
        step(model.module, optimizer)
        dist.barrier()
        raise ValueError

    assert [finding.kind for finding in failure(main).run.findings] == [KIND]
    assert failure(main, diagnose=False).run.findings == []
    assert failure(main, findings=False).run.findings == []


@pytest.mark.parametrize(
    ("first_bad", "steps", "when"),
    [(32, 70, "after step 32"), (43, 70, "in one of steps 41 to 44"), (68, 70, "steps 65 to 70")],
)
@pytest.mark.parametrize(
    "ending", ["return", pytest.param("load on one rank", marks=pytest.mark.slow)]
)
def test_drift_between_examined_steps_is_caught_and_dated_truthfully(
    first_bad, steps, when, ending
):
    def main():
        model, optimizer = wrapped()
        for number in range(1, steps + 1):
            step(model.module if number == first_bad else model, optimizer)
        if ending != "return" and dist.get_rank() == 0:
            model.module.load_state_dict(network().state_dict())

    text = only_finding(main, KIND)
    assert f"{when}:" in text
    assert "Call the wrapper" in text


def test_a_long_healthy_run_says_how_many_steps_were_compared():
    def main():
        model, optimizer = wrapped()
        for _ in range(70):
            step(model, optimizer)

    run = launch(main)
    assert run.findings == run.unwatched == []
    assert "the replicas' parameters, after 41 of 70 steps" in run.checked  # 32, 8 and the last


def test_a_layer_that_is_unfrozen_after_wrapping_is_named():
    (finding,) = run_case("unfreeze_after_wrap").findings
    assert (finding.kind, finding.level) == (KIND, "bug")
    assert "after step 4" in finding.cause
    assert "`0.weight` was frozen when DDP was built" in finding.advice


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit")  # from importing torch.distributed.optim
def test_local_sgd_is_only_a_caution():
    def by_hand():
        model, optimizer = wrapped()
        for number in range(1, 8):
            with model.no_sync():
                step(model, optimizer)
            if number == 5:
                for parameter in model.parameters():
                    dist.all_reduce(parameter.data, dist.ReduceOp.AVG)

    for run in (run_case("ok_local_sgd"), launch(by_hand)):
        (finding,) = run.findings
        assert (finding.kind, finding.level) == (KIND, "caution")
        assert "local SGD" in finding.advice
