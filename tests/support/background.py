"""Hurries or observes what protection does by itself in this process."""

import os

from surefoot.protection import rescue
from surefoot.protection.hooks import listing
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
