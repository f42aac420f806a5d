"""Calls through a line end as they would through Ray, and leave the actor free."""

import os
import pickle
import signal
import sys
import time
from multiprocessing import connection

import pytest
import ray
from ray.exceptions import RayActorError

from rayfl.distributed.lines import ActorLine, answer_calls

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="lines need /proc")]


@pytest.fixture
def actor(shared_ray):
    class Listener:
        def listen(self, requests, answers):
            answer_calls(self, requests, answers)

        def repeat(self, text, times, seconds=0):
            time.sleep(seconds)
            return text * times

        def fail(self):
            raise FileNotFoundError("the method's own")

        def die(self):
            os.kill(os.getpid(), signal.SIGKILL)

    handle = ray.remote(Listener).options(num_cpus=0).remote()
    yield handle
    ray.kill(handle)


def called(line, method, *arguments):
    line.send(pickle.dumps((method, arguments)))
    while not (connection.wait([line.answers], 0.05) or ray.wait([line.call], timeout=0)[0]):
        pass
    return line.receive()


def test_answers_of_any_size_arrive_and_the_actor_is_free_afterwards(actor):
    line = ActorLine(actor)
    assert [called(line, "repeat", "ab", times) for times in (0, 10**6, 2)] == ["", "ab" * 10**6, "abab"]
    line.close()
    assert ray.get([line.call, actor.repeat.remote("a", 2)], timeout=60) == [None, "aa"]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(("method", "error"), [("fail", FileNotFoundError), ("die", RayActorError)])
def test_an_error_or_a_death_is_reported_by_ray(actor, method, error, is_first):
    line = ActorLine(actor)
    if not is_first:
        called(line, "repeat", "a", 1)
    with pytest.raises(error):
        called(line, method)
    assert line.is_closed


@pytest.mark.parametrize("has_begun", [True, False])
def test_hanging_up_before_the_answer_is_no_error(actor, has_begun):
    line = ActorLine(actor)
    if has_begun:
        called(line, "repeat", "a", 1)
    line.send(pickle.dumps(("repeat", ("a", 10**6, 0.3))))
    line.close()
    assert ray.get([line.call, actor.repeat.remote("a", 2)], timeout=60) == [None, "aa"]
