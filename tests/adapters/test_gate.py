"""Whatever a framework does around an effect, the gate tells Perdure the truth about it."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Fail, NotDone, PermanentError, RetryAfter
from perdure.adapters.gate import Escape, Gate
from perdure_protocol.decisions import Terms
from perdure_protocol.errors import Abstained
from perdure_strategies.graph.questions import Asking

SAY_NOT_DONE = [
    NotDone("no"),
    RetryAfter(1),
    Fail("no"),
    Asking(Terms(question="Pay?"), 0, again=False),
]


def call(gate, error=None):
    with gate.call():
        if error:
            raise error


def test_a_call_that_returns_raises_nothing():
    with Gate({}) as gate:
        call(gate)


def test_an_error_gets_past_a_framework_that_catches_exceptions():
    with pytest.raises(TimeoutError), Gate({}) as gate:
        with suppress(Exception):
            call(gate, TimeoutError())
        pytest.fail("The framework went on.")


def test_an_error_is_raised_even_if_the_framework_swallows_everything():
    with pytest.raises(TimeoutError), Gate({}) as gate, suppress(BaseException):
        call(gate, TimeoutError())


def test_an_error_is_raised_as_itself_out_of_a_task_group():
    with pytest.raises(TimeoutError), Gate({}) as gate:
        try:
            call(gate, TimeoutError())
        except Escape as escape:
            raise BaseExceptionGroup("tasks", [escape]) from None


@pytest.mark.parametrize("first", [None, TimeoutError(), asyncio.CancelledError()], ids=repr)
def test_no_second_call_follows_one_that_may_have_acted(first):
    with pytest.raises((RuntimeError, TimeoutError)), Gate({}) as gate:
        with suppress(BaseException):
            call(gate, first)
        with gate.call():
            pytest.fail("It was called again.")


def test_no_call_follows_a_stop():
    made = []
    with pytest.raises(NotDone), Gate({}) as gate:
        gate.stop(NotDone("no"))
        with gate.call():
            made.append("call")
    assert not made


def test_a_call_that_the_framework_cut_short_is_in_doubt():
    cut_short = pytest.raises(RuntimeError, match="cut short")
    with cut_short, Gate({}) as gate, suppress(asyncio.CancelledError):
        call(gate, asyncio.CancelledError())


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize("error", SAY_NOT_DONE, ids=lambda error: type(error).__name__)
def test_nothing_can_say_not_done_once_the_call_has_returned(error, stopped):
    with pytest.raises(RuntimeError, match="it returned, and then came"), Gate({}) as gate:
        call(gate)
        raise gate.stop(error) if stopped else error


@pytest.mark.parametrize("error", SAY_NOT_DONE, ids=lambda error: type(error).__name__)
def test_what_says_not_done_before_the_call_is_raised_as_it_is(error):
    with pytest.raises(type(error)) as raised, Gate({}):
        raise error
    assert raised.value is error


def test_a_harmless_error_may_be_handled_and_the_call_be_made_again():
    with Gate({"not_done": (KeyError,)}, harmless=(ValueError,)) as gate:
        for error in (KeyError(), ValueError()):
            with suppress(KeyError, ValueError):
                call(gate, error)
        call(gate)


def test_an_effect_that_was_never_called_abstains():
    with pytest.raises(Abstained), Gate({}):
        pass


@pytest.mark.parametrize(("error", "final"), [(OSError(), False), (PermanentError(), True)])
def test_an_error_before_the_call_leaves_no_doubt(error, final):
    with pytest.raises(NotDone) as raised, Gate({}):
        raise error
    assert isinstance(raised.value, PermanentError) is final


def test_a_cancel_passes_through():
    with pytest.raises(asyncio.CancelledError), Gate({}) as gate:
        call(gate, asyncio.CancelledError())


def test_the_framework_may_handle_and_repeat_what_is_no_effect_but_not_perdures_own_errors():
    with pytest.raises(RetryAfter), Gate(None) as gate:
        with suppress(Exception):
            call(gate, TimeoutError())
        call(gate)
        with suppress(Exception):
            call(gate, RetryAfter(1))
