"""Hurries or observes what protection does by itself in this process."""

import contextlib
import os

from surefoot.protection import launcher, rescue
from surefoot.protection.hooks import listing
from surefoot.protection.hooks.open import diverted
from surefoot.protection.session import session
from surefoot.protection.stage import transaction


def retry_now():
    """Makes the next attempt at whatever is waiting for a held file or a mount."""
    session.backlog.retry()


def finish_as_at_exit():
    session.backlog.finish()


def forget_what_waits():
    session.backlog.jobs.clear()


def no_save_waits():
    return not transaction.waiting()


def saves_counted():
    """By saver, as the report at exit would give them."""
    return session.report._saves


def forget_what_was_said():
    """Protection says most things once in a process."""
    session.report.said.clear()
    session.report.forget()


def listing_as_others_do():
    """Inside this context, listings show protection's own files too."""
    return listing.Unfiltered()


def remember_as_unfinished(folder):
    """As when the start of a process has found the folder half saved."""
    listing.unfinished[os.path.basename(folder)] = {os.path.realpath(folder)}


def note_as_used(path):
    """As when the script has read or saved `path`, which a rescue requires."""
    rescue.note_use(path)


def rescue_a_save(path, write, needs=None):
    """As when the storage of `path` has gone. `write(to)` makes the save's files."""
    return rescue.put_aside(path, write, needs)


def take_back_rescued(folder):
    """As when a script first touches `folder`."""
    rescue.take_back(folder)


def patience():
    return launcher.patience()


def folders_that_refused_renames():
    """A test may add to this set. TensorFlow's saves to them go through memory."""
    return session.unrenamable_folders


def start_as_a_new_process():
    """With nothing waiting, and every folder still to be checked for interrupted saves."""
    forget_what_waits()
    session.recovered_folders.clear()


@contextlib.contextmanager
def diverting_nothing():
    """Meanwhile a path means the file on the disk, even if this process is rewriting it."""
    saved = dict(diverted)
    diverted.clear()
    try:
        yield
    finally:
        diverted.update(saved)


def is_rewriting():
    """Whether any file that this process has open is a draft that will replace another."""
    return bool(diverted)
