"""How long each wait lasts, in seconds, and why.

Write `waits.NAME` where the wait begins, and keep no copy, so that a test's value takes effect.
A name that ends in `_POLLS` gives the first and the longest pause of `retry.attempts`.
"""

# Threads and forks
WAKE = 0.05  # A long wait is made of such short ones, since on Windows Ctrl-C cannot end one.
THREAD_START = 2.0  # No thread can begin while a handler has interrupted `Thread.start`.
THREAD_SAMPLE = 0.03  # to see how busy a thread is. Some systems count in ticks of half as long.
LOG_LOCK = 1.0  # A signal handler may have interrupted the holder of a lock of `logging`.
FORK = 0.5  # A fork waits no longer for a call on a slow mount, nor such a call for a fork.
FORK_POLL = 0.001  # Both are usually over within about this time.

# Retries
CALL = 1.5  # for one call, which a virus scanner or a stuttering mount has refused
CALL_POLLS = (0.002, 0.05)  # Most holders let go at once, and looking is cheap.
OPERATION_PAUSES: tuple[float, ...] = (0.1, 0.5)  # before the second and third try of a whole one
IMPATIENT = 60.0  # After one wait in vain, calls fail at once, so that many files cost one wait.
LISTING_LAG = 120.0  # for a new file to be listed. NFS keeps a listing for up to a minute.

# Outages
PATIENCE = 600  # by default, which is time for a file server to restart
PREEMPTED = 2.0  # the patience that is left to a process that is about to be killed
EXITING = 30.0  # the patience that is left to a process whose script has ended without waiting
SILENCE = 10.0  # A shorter silence is never taken for a hang, whatever the patience.
STANDSTILL = 1.0  # A longer gap between looks means that the process stood still, as under Ctrl-Z.
OUTAGE_FIRST_PAUSE = 0.1  # Many outages are a stutter. Each later pause is twice the last.
OUTAGE_LONGEST_PAUSE = 2.0  # so that training goes on soon after the storage is back
REMINDER = 60.0  # between warnings, so that a log shows the outage without being filled by it
CLEAN_UP = 2.0  # for work that Ctrl-C has ended, to remove its files

# Buckets
BUCKET_FIRST_PAUSE = 0.2  # obstore's own retries last longer than a preempted job is given.
BUCKET_RETRYING = 180.0  # ends the retries of a request that times out each time
BUCKET_REQUEST = 60.0  # covers one request whole, body included
BUCKET_UPLOAD = 900.0  # covers one part of an upload, on a slow link that other parts share
BUCKET_DOUBT = 120.0  # how long a put that got no answer is thought able to arrive
BUCKET_REWRITE = 1.0  # GCS allows one write a second to a name.
BUCKET_CREDENTIALS = 540.0  # are kept. botocore renews any that have under ten minutes left.

# Other writers and readers
ABANDONED = 3600.0  # Another host's writer cannot be proved dead. What it left unchanged may go.
MOUNT_UPLOAD = 600.0  # after which a mount that acknowledges early is taken to have uploaded
CLAIM = 3.0  # that a process of another host may stand still on a stage that it has claimed
CLAIM_POLLS = (0.05, 0.05)  # Each look lists the stage and asks about every file in it.
LEASE = 60.0  # A reader that has died on another host holds up pruning no longer than this.
LEASE_REMOVAL_POLLS = (0.5, 0.5)  # A scanner has the lease's file open, and only pruning waits.
WATCH_FIRST_PAUSE = 0.02  # `watch` looks again soon, since saves may follow each other closely.
WATCH_LONGEST_PAUSE = 1.0  # An idle `watch` is at most so late, and costs the storage little.
PRUNING = 2.0  # for a writer that looked for leases just before a reader took one

# Several workers
WORKER_SILENCE = 300.0  # One that is saving sends heartbeats, however long the save takes.
WORKER_POLLS = (0.005, 1.0)  # Workers mostly arrive together, and many share the storage.
SHOW_ON_OTHER_HOST = 70.0  # for a new file. NFS keeps a listing for up to a minute.
RANKS = 5.0  # for every rank to make a call, before it counts as one that only some make
RANKS_GLANCE = 0.2  # the same, once a call of that kind has turned out not to be made by all
LOADER_TERMINATION = 0.1  # for a script's own handler of SIGTERM in a loader's worker
LOADER_DEATH = 5.0  # for a killed worker, which may be stuck in a call to the storage
LOADER_PARENT_POLL = 0.1  # A worker that ignores signals must soon follow its parent's end.

# Protected scripts
BACKLOG_POLLS = (0.5, 0.5)  # A save that a holder keeps out is retried while the script goes on.
BACKLOG_EXIT_POLLS = (0.1, 0.1)  # At exit the user is waiting for those tries.
STATE_FILE = 0.4  # for a writer that is replacing TensorFlow's state file, or pruning
STATE_FILE_POLLS = (0.05, 0.2)  # Each look scans the folder, so there are only a few.
HUB_LOCK = 600  # for another process's download, which is as long as TensorFlow Hub itself waits
HUB_LOCK_POLLS = (0.1, 0.1)  # The hub's own pause of five seconds would delay a finished download.
NOTICE_ECHO = 5.0  # A launcher passes on the whole job's signal, which is no second one.

# A script's mirror
MIRROR_LOOK = 0.5  # between looks at the folder, since a save is safe only once it is copied
MIRROR_LONGEST_REST = 10.0  # between looks, however long a folder of many files makes each take
MIRROR_INSTANT = 60.0  # for an instant between saves, which a script may never have
MIRROR_INSTANT_POLL = 0.1  # Such an instant may be brief.
MIRROR_RETRY = 30.0  # after a failure that is no outage, and so is unlikely to pass soon
MIRROR_LOG = 30.0  # between copies of a log, which grows all the time
MIRROR_RIVAL = 600.0  # for which another run's upload is not interrupted
MIRROR_ROOM_POLL = 0.2  # between looks at free space, so that pins go before the disk is full
MIRROR_OWNER_POLL = 1.0  # A killed script's forked child may keep open the pipe that would tell.
MIRROR_EXIT = 1.0  # for the mirror's process, which may hang on a mount as it ends
MIRROR_SIGNAL_ECHO = 0.3  # to hear that the script had a signal too, so that it does not get two
