"""Cutting a conversation anywhere leaves a prompt that a server accepts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_strategies.agents.messages import Message, give_distinct_ids, result_of
from perdure_strategies.agents.shortening import (
    Split,
    Summary,
    Window,
    fitting,
    halved,
    is_due,
    split_for,
    with_every_result,
)


def conversation(turns):
    """Each turn is a question, some rounds of that many calls, and an answer."""
    messages = [Message.system("Be brief.")]
    for number, rounds in enumerate(turns):
        messages.append(Message.user(f"Question {number}"))
        for count in rounds:
            reply = Message(role="assistant", tool_calls=[{"function": {"name": "f"}}] * count)
            give_distinct_ids(reply, messages)
            messages += [reply, *(result_of(call, "ok") for call in reply.tool_calls)]
        messages.append(Message.assistant(f"Answer {number}"))
    return messages


turns = st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=4)
SEEDED = settings(derandomize=True, deadline=None, database=None)


@SEEDED
@given(turns, st.integers(0, 30))
def test_a_cut_never_parts_a_call_from_its_result(turns, keep):
    messages = conversation(turns)
    split = Split.of(messages, keep)
    kept = split.without_old()
    called = [call.id for message in kept for call in message.tool_calls]
    assert called == [message.tool_call_id for message in kept if message.role == "tool"]
    assert [message.role for message in kept[:2]] == ["system", "user"]
    assert kept[-1] is messages[-1]
    assert len(kept) + len(split.old) == len(messages)


@SEEDED
@given(turns)
def test_halving_ends_at_the_last_question(turns):
    messages = conversation(turns)
    while fewer := halved(messages):
        assert len(fewer) < len(messages)
        messages = fewer
    last = len(turns) - 1
    assert [m.text for m in messages] == ["Be brief.", f"Question {last}", f"Answer {last}"]


def test_a_limit_of_tokens_counts_from_the_newest_message():
    messages = [Message.user("x" * 400) for _ in range(10)]
    assert fitting(Window(tokens=350), messages) == 3


def test_a_new_summary_covers_the_one_before():
    limit = Summary(messages=4)
    once = split_for(limit, conversation([[], [], []])).summarized("First summary")
    assert not is_due(limit, once)
    assert "First summary" in split_for(limit, once + conversation([[], []])[1:]).transcript()


def test_a_call_that_was_left_without_a_result_gets_one_in_the_prompt():
    system, question, call, first, _, _ = conversation([[2]])
    prompt = with_every_result([system, question, call, first, Message.user("Well?")])
    assert {m.tool_call_id for m in prompt[3:5]} == {c.id for c in call.tool_calls}
