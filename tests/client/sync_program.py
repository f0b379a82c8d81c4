"""What happens to a `SyncClient` in a process's life. test_sync_client.py reads the output."""

import atexit
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from functools import partial

from perdure import ConfigurationError, StoreError, SyncClient

say = partial(print, flush=True)
session = sys.argv[1]
warnings.filterwarnings("ignore", "This process .* is multi-threaded")


def in_a_child(work):
    if not (pid := os.fork()):
        try:
            work()
        except ConfigurationError as error:
            say(str(error).partition(",")[0])
        client.close()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def press_ctrl_c_in(name, wait):
    main = threading.main_thread().ident
    try:
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
        wait()
    except KeyboardInterrupt:
        say(f"Ctrl-C in {name}")


def watch(another):
    with suppress(StoreError):
        list(another.watch())


def outlive_the_main_thread():
    threading.main_thread().join()
    try:
        client.history(session)
    except StoreError as error:
        say(str(error).partition(",")[0])


client = SyncClient.connect(lazy=True)
in_a_child(
    lambda: say(
        "first used in a child:", client.start("helper", "1", session=session).wait().status
    )
)

reply = client.reply(session)
status = reply.wait()
events = reply.events(status.offset)
press_ctrl_c_in("result", reply.result)
press_ctrl_c_in("events", lambda: next(events))
reply.confirm(status.pending[0].id)
assert list(events) == list(reply.events(status.offset))
say(f"{reply.result().text}, and no event was lost")

in_a_child(client.sessions)
in_a_child(lambda: next(events))
in_a_child(lambda: SyncClient.connect(lazy=True).sessions())
say("the parent goes on:", len(client.sessions()))
client.close()
in_a_child(SyncClient.connect)
in_a_child(lambda: SyncClient.connect(lazy=True).delete(session))

# One client is closed as Python exits, and another is left with a thread waiting in it.
atexit.register((client := SyncClient.connect()).close)
threading.Thread(target=watch, args=(SyncClient.connect(),), daemon=True).start()
threading.Thread(target=outlive_the_main_thread).start()
