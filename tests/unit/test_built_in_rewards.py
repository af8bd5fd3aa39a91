"""`prime_rl.rewards`, called as TRL calls a reward function."""

import asyncio
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import verifiers.v1 as vf

from prime_rl.errors import UserError
from prime_rl.rewards import exact_match, last_number, math_answer, regex
from prime_rl.tasks.reverse_text.taskset import ReverseTextTask

REWARDS = [
    exact_match,
    last_number,
    math_answer,
    partial(regex, pattern="42"),
    partial(regex, pattern=r"\d+", column="answer"),
]


def test_they_are_light_to_import():
    code = "import sys, prime_rl.rewards; print(*{'sympy', 'numpy', 'torch', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize("opening", ["<think>\n", "Let me see. <think>", "<think>7</think><think>"])
def test_unfinished_reasoning_earns_nothing(reward, opening):
    replies = [f"{opening}maybe 42", f"{opening}42", f"{opening}Maybe 7</think>\n\n42"]
    assert reward(completions=replies, answer=["42"] * 3) == [0, 0, 1]


@pytest.mark.parametrize("reward", REWARDS)
def test_a_prompt_may_open_the_reasoning_and_a_message_may_have_no_content(reward):
    keywords = {"completion_ids": [[1]] * 2, "trainer_state": None, "answer": ["42"] * 2}
    assert reward(prompts=["Well?<think>\n"] * 2, completions=["42", "7</think>42"], **keywords) == [0, 1]
    messages = [[{"role": "assistant", "reasoning_content": "42"}], [{"role": "assistant", "content": "42"}]]
    assert reward(prompts=[[{"role": "user", "content": "Well?"}]] * 2, completions=messages, **keywords) == [0, 1]


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"\boxed{1{,}250}", "1250", "250"),
        (r"$\boxed{\$10,\!080}$", "10080", "80"),
        (r"1\,250\,000", "1250000", "0"),
        ("1\N{NARROW NO-BREAK SPACE}250", "1250", "250"),
        (r"\boxed{\frac{1}{2}}", "1/2", "2"),
        (r"so $x = -\dfrac34$.", "-0.75", "34"),
        (r"-\frac{-1}{2}", "0.5", "-0.5"),
        (r"\boxed{1\frac{1}{2}}", "1.5", "11/2"),
        ("1 1/2 cups", "3/2", "1/2"),
        ("1/2.5", "0.4", "5"),
        (r"\boxed{25\,\text{cm}^2}", "25", "2"),
        (r"\boxed{x = 90^\circ}", "90", "9"),
        (r"\boxed{\textbf{42} apples}", "42", "4"),
        (r"\boxed{7}, or rather 8!", "8", "7"),
    ],
)
def test_last_number_reads_a_number_however_it_is_typeset(reply, right, wrong):
    assert last_number([reply] * 2, answer=[right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    "reply",
    [
        *(r"2\sqrt{3}", "2√3", "sqrt(3)", "2^3", "2^{3}", "3^x", r"3\pi", "x/3", r"\frac{\pi}{3}", r"\frac{3}{x}"),
        *("3/0", r"\boxed{x + 3}", r"\boxed{3x}", r"\boxed{(2, 3)}", r"\boxed{2, 3}", r"\boxed{3"),
    ],
)
def test_last_number_pays_nothing_for_a_part_of_an_expression(reply):
    assert last_number([reply] * 2, answer=["2", "3"]) == [0, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"2\sqrt{3}", r"So it is $\boxed{\sqrt{12}}$.", "3"),
        (r"2\sqrt{3}", r"2\sqrt{3}", "2"),
        (r"2\sqrt{3}", r"It is 2\sqrt{3}.", r"It is $2\sqrt{2}$."),
        ("2", "The answer is 2.", r"The answer is 2\sqrt{3}"),
        ("2", "2.", "2x"),
        ("18", "**18**", "**8**"),
        ("18", "<answer>18</answer>", "#### 8"),
        ("Paris", r"\boxed{Paris}", r"\boxed{Pairs}"),
        (r"$\frac{1}{2}$", "0.5", r"\boxed{2}"),
        ("1,250", r"\boxed{1{,}250}", r"\boxed{250}"),
        ("[1, 2]", r"\boxed{[1,2]}", r"\boxed{[1,2)}"),
        ("x^2 + 2x + 1", r"\boxed{(x+1)^2}", r"\boxed{1}"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", r"\boxed{(\pi/2, 3)}"),
        (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}", r"\boxed{\text{Carla}}"),
        (r"Half of $8$ is $\boxed{4}$.", "4", "8"),
        ("48 + 24 = 72\n#### 72", "She sold 72 clips.", "She sold 48 clips."),
        (2.5e-07, "0.00000025", "2.5"),
        (["1", "2"], "2", r"Perhaps $2$. No: \boxed{\frac{}}"),
    ],
    ids=str,
)
def test_math_answer(answer, right, wrong):
    assert math_answer([right, wrong, "", right], answer=[answer] * 3 + [None]) == [1, 0, 0, None]


def test_math_answer_refuses_a_solution_whose_result_is_not_marked():
    with pytest.raises(UserError, match="is a sentence"):
        math_answer([""], answer=["Add 2 and 3, and the sum is 5."])
    assert math_answer(["5"], answer=[r"5 \text{ miles in an hour}"]) == [1]


def test_cells_as_pandas_gives_them():
    assert exact_match(["4", "paris", "4"], answer=[4.0, np.array(["Paris", "paris"]), np.nan]) == [1, 1, None]
    assert exact_match(["4", "4"], "a.b.c", a=[{"b": {"c": 4}}, {"b": None}]) == [1, None]


@pytest.mark.parametrize("cell", ["['a' 'b']", " [1, 2] ", "[]", '[{"text": "a"}]', [{"text": "a"}], [["a"]]], ids=str)
def test_a_cell_that_is_not_an_answer_is_refused(cell):
    with pytest.raises(UserError, match=r"looks like a list|must be text or a number"):
        exact_match(["a"], answer=[cell])


def test_an_answer_may_be_meant_to_look_like_a_list():
    assert exact_match(["[1, 2]", "1"], as_text=True, answer=["[1, 2]"] * 2) == [1, 0]
    assert regex(["so [1, 2]"], r"\[.*\]", "answer", as_text=True, answer=["[1, 2]"]) == [1]
    assert exact_match(["[unknown]"], answer=["[unknown]"]) == [1]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("3 + 4 = 7.", "007", 1),
        ("7, or rather 8", 7, 0),
        ("It is -$1,000.50", "so\n#### -1000.5", 1),
        ("1,2,3", "3", 1),
        ("pages 3-4", "4", 1),
        ("x = \N{MINUS SIGN}4", "4", 0),
        ("about .5", "1/2", 1),
        ("0.0000001", 1e-07, 1),
        ("9007199254740993", "9007199254740992", 0),
        ("9" * 5000, "9", 0),
        ("<think>7</think>no idea", "7", 0),
        ("<think>Is it 7? Or", "7", 0),
        ("Is it 8?</think>7", "7", 1),
        ("2", [1, 2], 1),
        ("It costs $18.", "$18.00", 1),
        ("50%", "50%", 1),
        ("0", 0, 1),
        ("7", " ", None),
        ("7", float("nan"), None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_last_number(reply, answer, expected):
    assert last_number([reply], answer=[answer]) == [expected]


@pytest.mark.parametrize(
    "answer",
    [
        *("1,5", "0,500", "1.234,5", "1.234.567", "1\N{NO-BREAK SPACE}000", r"\frac{1}{2}", "2^5", r"2\sqrt{3}", "1/0"),
        *(r"3\pi", "(1, 2)", "x + 2", "6 - 5i", "52_8", "1,-2", "12:30", "2024-01-05", "3 million", "3 or 4"),
    ],
)
def test_an_answer_that_last_number_would_misread_is_refused(answer):
    with pytest.raises(UserError, match=r"written like 1234\.5.*`math_answer`"):
        last_number(["5"], answer=[answer])


def test_exact_match_and_regex():
    assert exact_match(["Zürich"], answer=["Zu\N{COMBINING DIAERESIS}rich"]) == [1]
    assert exact_match([" 007\n", "7", "a", "7"], answer=["007", "007", "A", 7]) == [1, 0, 0, 1]
    assert exact_match([[{"role": "assistant", "content": "a"}]], "key", ignore_case=True, key=["A"]) == [1]
    assert last_number(["3.14", "3.2"], tolerance=0.01, answer=["3.15"] * 2) == [1, 0]
    replies = ["<a>1</a> <a>\n2</a>", "<a>1</a>", "2"]
    assert regex(replies, "<a>(.*?)</a>") == [1, 1, 0]
    assert regex(replies, "<a>(.*?)</a>", "answer", answer=["2"] * 3) == [1, 0, 0]
    replies = ["<think><a>2</a></think>no idea", "<think>so <a>2</a> or", "<think>1</think><a>2</a>"]
    assert regex(replies, "(?:</think>)?<a>(.*?)</a>", "answer", answer=["2"] * 3) == [0, 0, 1]
    assert regex(replies, "^<think>.*</think>") == [1, 0, 1]


def test_reverse_text_pays_nothing_for_reasoning():
    task = ReverseTextTask(vf.TaskData(prompt="ab"))
    right, wrong = "<reversed_text>ba</reversed_text>", "<reversed_text>x</reversed_text>"
    replies = [f"Well. <think>{right}", f"{right}</think>{wrong}", f"{wrong}</think>{right}"]
    assert [asyncio.run(task.similarity(SimpleNamespace(last_reply=reply))) for reply in replies] == [0, 0, 1]
