"""What `explain` concludes from files: those of live launches, and made-up ones."""

import pickle
import random
import shutil

import pytest
from typer.testing import CliRunner

from ddplab.analysis import analyze
from ddplab.cli import app
from ddplab.trace import record_writer
from ddplab.trace.events import COMMUNICATION, Ending, Group, Raised, SourceLine, Unwatched
from ddplab.trace.record_folder import list_folder
from ddplab.trace.record_format import Ended
from tests.analysis.test_analyze import record
from tests.programs import run_case
from tests.recording.records import MadeUpRank, analysed, explained, made_up

TIMEOUT = Raised("RuntimeError", "Timed out waiting 30000ms for recv operation to complete", ())
LOST = Raised("RuntimeError", "Connection closed by peer [127.0.0.1]:1", ())
MORE_CASES = ("unused_parameter", "split_per_rank", "loss_params_unwrapped", "eval_padding")
MORE_CASES += ("all_ranks_one_file", "load_before_saved", "same_seed_noise", "async_never_waited")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def little_room(monkeypatch):
    for name, size in {
        "_FIRST_TRAFFIC": 600,
        "_LATEST_TRAFFIC": 6000,
        "_BETWEEN_TALLIES": 500,
    }.items():
        monkeypatch.setattr(record_writer, name, size)


def warmed_up(folder, size, **options):
    ranks = made_up(folder, size, **options)
    for rank in ranks:
        rank.call()
    return ranks


def verdict(run):
    return run.diagnosis and (run.diagnosis.kind, run.diagnosis.ranks)


def by_signal(rank, words=b"Stack (most recent call first):\n"):
    with rank.path.open("ab") as file:
        file.write(words)


@pytest.mark.parametrize(
    "case",
    [
        "send_send_deadlock",
        "uneven_batches",
        "missing_set_epoch",
        *(pytest.param(case, marks=pytest.mark.slow) for case in MORE_CASES),
    ],
)
def test_files_give_what_the_live_launch_gave(monkeypatch, folder, case):
    run, stored = record(monkeypatch, lambda: run_case(case))
    ranks = made_up(folder, run.world_size, host="one")
    for rank, event in pickle.loads(stored):
        if isinstance(event, Ending):
            ranks[rank].send.end(Ended(event, 100.0))
        else:
            ranks[rank].send(event)
    for rank in ranks:
        rank.stand(100)
    found = analysed(folder, alive=range(run.world_size)).analysis
    assert run.diagnosis or run.findings
    assert list(map(str, found.findings)) == list(map(str, run.findings))
    assert found.checked == analyze(pickle.loads(stored)).checked
    assert verdict(found) == verdict(run)
    assert not run.diagnosis or found.diagnosis.cause == run.diagnosis.cause


def random_job(folder, rng):
    """Ranks that have done a long, right program, with their files filling at different rates."""
    size = rng.randint(2, 4)
    ranks = [MadeUpRank(folder, rank, size, skew=rng.uniform(-1e4, 1e4)) for rank in range(size)]
    pair = Group("pair", tuple(sorted(rng.sample(range(size), 2))))
    chatter = [rng.randint(0, 3) for _ in ranks]
    tags, from_anyone = rng.choice([1, 3, 1000]), rng.random() < 0.3
    for step in range(rng.randint(5, 150)):
        source, target = rng.sample(range(size), 2)
        shapes = {"common_shapes": ((step % 5 + 1,),)}
        what, tag = rng.choice(["all", "all", "pair", "send", "send", "new"]), rng.randrange(tags)
        for rank in ranks:
            if what == "all":
                rank.call(**shapes)
            elif what == "new":
                rank.call("new_group", Group(f"new{step}", pair.ranks))
            elif what == "pair" and rank.rank in pair.ranks:
                rank.call(group=pair, **shapes)
            elif what == "send" and rank.rank == source:
                rank.call("send", peer=target, tag=tag, **shapes)
            elif what == "send" and rank.rank == target:
                peer = None if from_anyone else source
                rank.call("recv", peer=peer, tag=tag, **shapes)
            for _ in range(chatter[rank.rank]):
                rank.backward()
            rank.now = step * 0.01
    return ranks


@pytest.mark.parametrize("seed", range(16))
def test_dropped_calls_neither_make_a_hang_nor_hide_one(folder, little_room, monkeypatch, seed):
    monkeypatch.setattr("ddplab.trace.record_tally._MOST_CHANNELS", 12)
    ranks = random_job(folder, random.Random(seed))
    for rank in ranks:
        rank.stand(60)
    everyone = range(len(ranks))
    run = analysed(folder, alive=everyone)
    assert run.diagnosis is None and not list(run.history.pairing.open_calls())

    ranks[0].call(group=Group("last", (0, 1)), returns=False)
    for rank in ranks[1:]:
        rank.call(returns=False)
    for rank in ranks:
        rank.stand(60)
    run = analysed(folder, alive=everyone)
    tallies_whole = all(b'"whole":false' not in rank.path.read_bytes() for rank in ranks)
    assert verdict(run) == ("deadlock", tuple(everyone)) if tallies_whole else run.diagnosis


def test_a_mismatch_at_the_start_outlasts_the_calls_after_it(folder, little_room):
    for rank in made_up(folder, 2):
        rank.call(reduction="MAX" if rank.rank else "SUM")
        for _ in range(300):
            rank.call()
        rank.end()
    run = analysed(folder)
    assert verdict(run) == ("mismatch", (0, 1)) and run.trace[0][0].position > 200


def test_backward_passes_are_counted_through_what_was_dropped(folder, little_room):
    for rank in made_up(folder, 2):
        for _ in range(300 + rank.rank):
            rank.backward()
            rank.call()
        rank.end()
    assert [known.backward_passes for known in analysed(folder).history.ranks] == [300, 301]


@pytest.mark.parametrize("seed", range(8))
def test_no_harm_to_a_healthy_jobs_files_makes_a_hang(folder, little_room, seed):
    rng = random.Random(seed)
    ranks = random_job(folder, rng)
    for rank in ranks:
        rank.stand(60)
        rank.end()
    path = rng.choice(ranks).path
    whole = path.read_bytes()
    for _ in range(12):
        start = rng.randrange(len(whole))
        junk = rng.randbytes(rng.choice([1, 5, 500]))
        rest = rng.choice([b"", junk + whole[start + len(junk) :], whole[start + len(junk) :]])
        path.write_bytes(whole[:start] + rest)
        run = analysed(folder)
        assert run.diagnosis is None, run.diagnosis
        if not rest and start < len(whole.rstrip()):
            assert any("cut short" in note or "No readable" in note for note in run.notes)


def test_files_read_at_different_moments_are_no_deadlock(folder):
    first, second = warmed_up(folder, 2)
    first.call("send", peer=1, returns=False)
    second.call("send", peer=0, returns=False)
    assert analysed(folder, alive=(0, 1)).diagnosis is None
    first.stand(2), second.stand(2)
    assert verdict(analysed(folder, alive=(0, 1))) == ("deadlock", (0, 1))


def test_a_busy_rank_is_a_hang_only_after_a_while(folder):
    waiting, busy = warmed_up(folder, 2)
    waiting.call(returns=False)
    waiting.stand(5), busy.stand(5, SourceLine("train.py", 9, "save()"))
    run = analysed(folder, alive=(0, 1))
    assert run.diagnosis is None and any("train.py:9  save()" in note for note in run.notes)
    run = analysed(folder, alive=(0, 1), patience=4)
    assert verdict(run) == ("timeout", (1,)) and run.diagnosis.evidence[1].site.text == "save()"
    busy.send(Unwatched(COMMUNICATION, "KeyError"))
    assert analysed(folder, alive=(0, 1), patience=4).diagnosis is None


def test_a_hang_is_seen_beside_a_missing_file_but_not_blamed_on_it(folder):
    ranks = warmed_up(folder, 3)
    ranks[2].path.unlink()
    for rank in ranks[:2]:
        rank.call(returns=False)
        rank.stand(100)
    run = analysed(folder, alive=(0, 1))
    assert verdict(run) == ("timeout", (0, 1)) and "may lie with rank 2" in run.diagnosis.advice


@pytest.mark.parametrize("crossed", [False, True])
def test_on_nccl_positions_show_the_hang_that_the_watchdog_ended(folder, crossed):
    ranks = warmed_up(folder, 3)
    for rank in ranks[:2]:
        rank.call(), rank.call()
    if crossed:
        ranks[2].call(group=Group("1", (0, 2)))
    for rank in ranks:
        rank.stand(600)
    by_signal(ranks[0], b"Fatal Python error: Aborted\n\n")
    by_signal(ranks[1]), by_signal(ranks[2])
    run = analysed(folder)
    assert verdict(run) == (("deadlock", (0, 1, 2)) if crossed else ("timeout", (2,)))
    assert run.diagnosis.calls[0].position == 2 and "guess" in run.diagnosis.advice


def test_a_rank_that_came_after_the_timeout_is_still_the_cause(folder):
    early, late = MadeUpRank(folder, 0, 2), MadeUpRank(folder, 1, 2, skew=-3600)
    early.call(), late.call()
    early.call(returns=False), early.fail_wait(30)
    early.call("barrier", returns=False), early.fail_wait(0), early.end(TIMEOUT)
    late.now += 45
    late.call(returns=False), late.fail_wait(0), late.end(LOST)
    run = analysed(folder)
    assert verdict(run) == ("timeout", (1,))
    assert any("3600.0 s apart" in note for note in run.notes)
    assert run.trace[0][0].end == pytest.approx(run.trace[1][0].end, abs=1e-5)


@pytest.mark.parametrize(("silent_after", "kind"), [(0, "died"), (60, "timeout")])
def test_sigkill_is_the_cause_only_if_it_came_first(folder, silent_after, kind):
    waiting, silent = MadeUpRank(folder, 0, 2), MadeUpRank(folder, 1, 2, skew=500)
    waiting.call(), silent.call()
    waiting.call(returns=False), waiting.fail_wait(30), waiting.end(TIMEOUT)
    silent.stand(silent_after)
    assert verdict(analysed(folder)) == (kind, (1,))


def test_a_deadlock_is_found_though_one_rank_saw_the_other_go(folder):
    ranks = warmed_up(folder, 2)
    for rank in ranks:
        rank.call("recv", peer=1 - rank.rank, returns=False)
        rank.stand(100)
    by_signal(ranks[0]), ranks[1].fail_wait(0)
    assert verdict(analysed(folder)) == ("deadlock", (0, 1))


def test_a_rank_whose_file_merely_stopped_was_not_killed(folder):
    going, stopped = warmed_up(folder, 2)
    stopped.stand(0)
    going.now += 100
    for _ in range(50):
        going.call()
    going.end()
    run = analysed(folder)
    assert run.diagnosis is None and any("rank 1 is cut short" in note for note in run.notes)


def test_jobs_with_one_name_are_kept_apart_even_with_files_missing(folder):
    for created, ranks in ((100.0, [0]), (200.0, [1, 0]), (300.0, [1])):
        for order, rank in enumerate(ranks):
            MadeUpRank(folder, rank, 3, created=created + order / 10).end()
    MadeUpRank(folder, 2, 3, created=200.5, restarts=4).end()  # its agent counts differently
    shutil.copytree(folder, folder.parent / "copy")
    (folder.parent / "copy").rename(folder / "copy")
    assert [sorted(a.files) for a in list_folder(folder).attempts] == [[0], [0, 1, 2], [1]]


def test_files_of_three_jobs_are_not_taken_for_two_whole_ones(folder):
    for created, rank in ((100.0, 0), (200.0, 0), (200.1, 1), (300.0, 1)):
        MadeUpRank(folder, rank, 2, created=created, host="one").end()
    assert [sorted(a.files) for a in list_folder(folder).attempts] == [[0], [0, 1], [1]]


def test_junk_and_newer_files_are_named_and_bad_options_refused(folder):
    def refusal(*words):
        done = CliRunner().invoke(app, ["explain", str(folder), *words])
        assert done.exit_code == 2
        return done.output

    assert "no folder" in refusal()
    (folder / "sub.ddplab").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    (folder / "later.ddplab").write_bytes(b"ddplab record 2\n")
    (folder / "pickle.ddplab").write_bytes(pickle.dumps([1]))
    assert "later.ddplab has format 2, which needs a newer ddplab." in refusal()
    MadeUpRank(folder, 0, 1).end()
    report = explained(folder)
    assert report["exit_code"] == 0 and "pickle.ddplab is no record of ddplab's." in report["notes"]
    for option in ("--attempt=1", "--trace=train.py", "--timeline=x.json", "--patience=nan"):
        assert option.partition("=")[0] in refusal(option)
