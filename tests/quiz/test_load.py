"""An author's mistake in questions.toml gets the file, the question and the cause."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab.quiz import QuestionError, question_ids
from ddplab.quiz.load import load
from tests.quiz.samples import QUESTIONS, write_questions

LINES = QUESTIONS.splitlines()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("version = 1", "", ": the file must begin with `version = 1`"),
        ("version = 1", "version = 2", " is for a newer ddplab"),
        ('"Count."', '"Count.', ", question 'pick': not valid TOML"),
        ('id = "pick"', "", ", question 2: `id` is missing"),
        ('id = "pick"', 'id = "a b"', ", question 'a b': an id is made of"),
        ('id = "pick"', 'id = "total"', ", question 'total': an earlier question has the same id"),
        ('"hard"', '"tough"', ", question 'pick': `difficulty` must be easy, medium or hard"),
        (
            'hint = "Count',
            'hnit = "Count',
            "'pick': there is no key `hnit` here. Did you mean `hint`",
        ),
        ('"Count."', '" "', "'pick': `hint` is empty"),
        ('["Guessing."]', '"Guessing."', "'total': `mistakes` must be a list"),
        ('["Guessing."]', "[]", "'total': `mistakes` is empty"),
        ("___call___", "___value___", "'total': two blanks have the same name"),
        ("___call___", "___Call___", "'total': a blank is written ___name___"),
        ("___call___(value)", "___call___(value", "'total': `code` is not valid Python"),
        ('["call"]', '["cal"]', "'total', option 2: `right` names `cal`"),
        ('["call"]', "true", "'total', option 2: `right` must be a list"),
        ('right = ["call"]', "", "'total': no option is right in the blank `call`"),
        ('why.elsewhere = "That is no name."', "", "option 3: `why` must say what is wrong with"),
        ("why.value", "why.valve", "'total', option 3, why: there is no key `valve`"),
        ('text = "7"', 'text = "7"\nclaims = "7"', "option 3: `claims` is for multiple choice"),
        ('["Guessing."]', "[1]", "'total', mistakes 1: this must be text, not 1"),
        ('"That is not the rank."', '""', "'total', option 3, why: `value` is empty"),
        ('text = "7"', "text = 7", "'total', option 3: `text` must be text"),
        ('"Second"', '"First"', "'pick': two options have the same text"),
        ('"Second"', '"Second"\nclaims = "2"', "'pick': `claims` is about a `demo`"),
        ('"Second"', '"Second"\nshows = "2"', "'pick', option 2: `shows` is about"),
        ('"Second"', '"Second"\nrun.nodes = 2', "'pick', option 2, run: there is no `code`"),
        ('"The fourth."', '"4"\ndemo = [{code = "1"}]', "'pick': with a `demo`, the right option"),
        ('"value == 1"', '"value = 1"', "'total', run: `expect` is not valid Python"),
        ("[question.run]", "[question.run]\nnodes = 3", "'total', run: 2 ranks can't be split"),
        ("[question.run]", "[question.run]\nworld_size = true", "`world_size` must be a whole"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, complaint):
    assert old in QUESTIONS
    with pytest.raises(QuestionError) as raised:
        load(write_questions(tmp_path, QUESTIONS.replace(old, new, 1)))
    assert str(raised.value).startswith(f"{tmp_path.name}/questions.toml")
    assert complaint in str(raised.value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from([number for number, line in enumerate(LINES) if " = " in line]),
    st.sampled_from(["", "3", "true", '""', '"("', "[]", "[1]", '["x"]', "{}", "{a = 1}", "[{}]"]),
)
def test_no_value_gets_another_kind_of_error(tmp_path_factory, number, value):
    lines = list(LINES)
    lines[number] = value and f"{lines[number].partition(' = ')[0]} = {value}"
    try:
        questions = load(write_questions(tmp_path_factory.mktemp("lesson"), "\n".join(lines)))
    except QuestionError as error:
        assert "questions.toml" in str(error)
    else:
        assert all(all(question.key) for question in questions.values())


def test_a_missing_or_misencoded_file(tmp_path):
    assert question_ids(tmp_path) == []
    with pytest.raises(QuestionError, match=r"There is no questions\.toml in"):
        load(tmp_path)
    (tmp_path / "questions.toml").write_text(QUESTIONS, encoding="utf-16")
    with pytest.raises(QuestionError, match="UTF-8"):
        load(tmp_path)


def test_ids_come_in_order_without_torch_or_widgets(tmp_path):
    code = (
        "import sys; from ddplab.quiz import question_ids\n"
        "print(*question_ids('.'), {'torch', 'anywidget'} & set(sys.modules))"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=write_questions(tmp_path))
    assert shown.decode().strip() == "total pick hostile held set()"
