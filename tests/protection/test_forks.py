"""A fork leaves no hook stuck in the child."""

import sys

import pytest
from support.scripts import protected, said

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

# The fork comes as another thread's hook imports its Nth module, for each N in turn.
FORKS_IN_AN_IMPORT = """
    import os, shutil, signal, sys, threading

    def use(name):
        os.mkdir(name)
        with open(f"{name}/state.pkl", "wb") as file:
            file.write(b"state")
        shutil.rmtree(name)

    def on_import(event, _):
        if event == "exec" and threading.current_thread().name == "saver":
            turn.release()
            go_on.acquire()

    def save():
        use("parent")
        done.append(True)
        turn.release()

    turn, go_on, done, statuses = threading.Semaphore(0), threading.Semaphore(0), [], []
    sys.addaudithook(on_import)
    threading.Thread(target=save, name="saver").start()
    for number in range(10_000):
        turn.acquire()
        if done:
            break
        if number % 16 == 0:
            if not (pid := os.fork()):
                signal.alarm(60)
                use(f"child{number}")
                from support import background
                os._exit(background.saves_counted() != {"open": 1})
            statuses.append(os.waitpid(pid, 0)[1])
        go_on.release()
    print(len(statuses) > 2, *set(statuses))
"""


def test_a_child_that_is_forked_while_a_thread_makes_the_first_save_is_protected(tmp_path):
    assert said(protected(FORKS_IN_AN_IMPORT, tmp_path)) == "True 0"


def test_a_child_can_write_to_a_file_that_another_thread_was_writing_to(tmp_path):
    code = """
        import os, signal, threading
        file, is_inside, has_forked = open("log.bin", "wb", 0), threading.Event(), threading.Event()
        def write():
            with file.rewrite.lock:  # as in a slow write
                is_inside.set()
                has_forked.wait()
        file.write(b"parent ")
        threading.Thread(target=write).start()
        is_inside.wait()
        if not (pid := os.fork()):
            signal.alarm(60)
            file.write(b"child")
            os._exit(0)
        has_forked.set()
        print(os.waitpid(pid, 0)[1], open("log.bin").read())
    """
    assert said(protected(code, tmp_path)) == "0 parent child"
