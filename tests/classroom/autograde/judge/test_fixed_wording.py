import pytest

from ddpgrade.classroom.autograde.judge.fixed_wording import fixed_wording

CHECK = """
def check(count, name, late):
    expect(False, f"it takes {count} collectives for the {name or 'mean'}.")
    raise Wrong("only rank 0 gets it.").amended(prefix="after a restart, ")
"""


@pytest.mark.parametrize(
    ("mistake", "shown"),
    [
        ("it takes 12 collectives for the mean.", "it takes … collectives for the mean."),
        ("it takes five collectives for the secret.", "it takes … collectives for the …."),
        ("after a restart, only rank 0 gets it.", "after a restart, only rank 0 gets it."),
        ("secret only rank 0 gets it.", "… only rank 0 gets it."),
        ("it raises an error.", "it raises an error."),  # the kit's
        ("the secret is five.", "it fails on the hidden test's inputs."),
        ("it takes " * 500, "it fails on the hidden test's inputs."),
    ],
    ids=range(7),
)
def test_only_the_checks_own_words_are_kept(tmp_path, mistake, shown):
    (tmp_path / "checks.py").write_text(CHECK)
    assert fixed_wording(mistake, tmp_path / "checks.py") == shown
