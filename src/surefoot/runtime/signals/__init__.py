"""What a signal does.

    preemptions      which signals mean that the job is about to be killed, and dying of one
    stop_flag        with a `Run`, such a signal sets `stop_requested`
    takeover         in a protected trainer, it is held back, but a second SIGTERM is not
    loader_workers   in both cases, a `DataLoader`'s workers outlive it

`protection/notice.py` has what a protected trainer then does: the ranks agree, save and end.
"""
