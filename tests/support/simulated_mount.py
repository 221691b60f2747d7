"""A simulated disk with a mount on it, whose listings can lag and which can drop."""

import re

from support import simulated_processes
from support.simulated_disk import Directory, SimulatedDisk
from surefoot.storage.system import Mount


class SimulatedMount(SimulatedDisk):
    """The mount point is the folder `runs`. The test itself always sees the storage as it is."""

    def __init__(self, *, windows=False):
        self.mounted, self.lagging, self.unlisted = True, False, set()
        self.bare = Directory()  # what is beneath the mount
        super().__init__(windows=windows)

    def is_dropped(self):
        return not self.mounted and simulated_processes.current() is not None

    def mount_of(self, path):
        return Mount("/" if self.is_dropped() else "/runs")

    def unmounted(self, path, mount):
        return "/runs" if mount.point == "/" else None

    def _parent(self, path):
        if not self.is_dropped():
            return super()._parent(path)
        beneath = SimulatedDisk(windows=self.windows)
        beneath.find("C:" if self.windows else "/").entries["runs"] = self.bare
        return beneath._parent(path)

    def _add(self, path, node):
        if self.lagging:
            self.unlisted.add(_last_name(path))
        return super()._add(path, node)

    def rename(self, source, target):
        directory, name = self._parent(target)
        if self.lagging and name not in directory.entries:
            self.unlisted.add(name)
        super().rename(source, target)

    def scan(self, path):
        hidden = self.unlisted if simulated_processes.current() else ()
        return {name: entry for name, entry in super().scan(path).items() if name not in hidden}


def _last_name(path):
    return re.split(r"[/\\]", path)[-1]
