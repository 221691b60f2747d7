"""`repair`: mends by adding. Whatever it replaces is kept under another name."""

import dataclasses
import os

from surefoot._text import cause, quoted, remedy
from surefoot.codec import state_file
from surefoot.commands import pointers, record_files, stranded, walking
from surefoot.commands.inventory import Inventory, Item, nothing_at
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, PathError, SaveError, SurefootError
from surefoot.records.files import RecordFile
from surefoot.run import names, reading
from surefoot.run.checkpoint import Location
from surefoot.storage import Store, local
from surefoot.storage.staging import HeldError, Stage, finish


@dataclasses.dataclass
class Repair:
    path: str
    done: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)  # what still stops a restore


def repair(target: Store | Location | RecordFile, output: str | None, progress: Progress) -> Repair:
    """`output` is for a record file."""
    if isinstance(target, RecordFile):
        return Repair(target.path, record_files.salvage(target, output, progress))
    store = target.store if isinstance(target, Location) else target
    result = Repair(store.locate())
    try:
        _repair_folder(store, result, progress)
    except SurefootError:
        raise
    except OSError as error:
        advice = remedy(error, "Close what holds it, or check permissions and free space.")
        raise SaveError(
            f"Cannot repair {quoted(store.locate())}: {cause(error)}"
            f"{reading.held_by(store, state_file.NAME, error)}. {advice}"
        ) from error
    return result


def _repair_folder(store: Store, result: Repair, progress: Progress) -> None:
    for stage in stranded.waiting_stages(store):
        _publish(stage, result)
    inventory = before = Inventory(store)
    recovered = []
    for folder in (temp_folders := stranded.temp_folders(inventory)):
        where = quoted(store.locate(folder))
        try:
            prefix, is_new = stranded.recover(inventory, folder, progress)
        except DamagedError as error:
            reason = str(error).partition(" Use an earlier")[0]
            result.notes.append(f"{reason} That save cannot be recovered, and is left alone.")
            continue
        if is_new:
            result.done.append(f"Recovered the save in {where} as {quoted(prefix)}.")
            inventory = Inventory(store)
            if _is_newest(before, folder, names.step_in(prefix)):
                recovered.append(prefix)
        result.notes.append(f"{quoted(prefix)} holds all that is in {where}, which you may delete.")
    if inventory.items:
        _take_back_notes_of_damage(inventory, result, progress)
        _mend_state_file(inventory, recovered, result, progress)
        result.notes += filter(None, [Inventory(store).overlooked()])
    elif lost := inventory.lost():
        result.problems += [f"{problem.partition(' Restore')[0]}" for problem in lost]
        result.problems.append("No other checkpoint is there. Restore the files from a copy.")
    elif files := list(walking.record_files(inventory.folder)):
        for file in files:
            try:
                result.done += record_files.salvage(file, None, progress)
            except PathError as error:
                result.problems.append(str(error))
    elif temp_folders:
        result.problems.append("No other checkpoint is there.")
    elif not (result.done or result.problems):
        raise nothing_at(store, "checkpoint or record file")


def _take_back_notes_of_damage(inventory: Inventory, result: Repair, progress: Progress) -> None:
    for item in inventory.own_items:
        if inventory.is_noted_damaged(item.prefix) and not (item.problem or item.damage(progress)):
            inventory.store.delete(names.private(names.DAMAGED + item.prefix))
            result.done.append(f"{quoted(item.prefix)} verifies again, and counts as sound.")


def _is_newest(inventory: Inventory, folder: str, step: int) -> bool:
    """A save may have been stranded long ago, by a run that has since gone on."""
    written = max(entry.modified for entry in inventory.store.list(folder).values())
    sound = [item for item in inventory.by_age if not item.problem]
    return not sound or (step, written) >= (sound[-1].about.step, sound[-1].about.time)


def _mend_state_file(
    inventory: Inventory, recovered: list[str], result: Repair, progress: Progress
) -> None:
    where = quoted(inventory.store.locate(state_file.NAME))
    items = [item for item in inventory.by_age if not item.unfinished]
    items.sort(key=lambda item: (item.name is not None, item.prefix in recovered))

    def verifies(item: Item) -> bool:
        if damage := item.damage(progress):
            result.notes.append(f"{damage.partition(' Use an earlier')[0]} It is left alone.")
        return not damage

    while items and not verifies(items[-1]):
        items.pop()
    if not items:
        result.problems.append("No checkpoint there verifies. Restore one from a copy.")
    elif inventory.folder.state_file_is_foreign():
        kind = "no state file" if inventory.folder.has_file(state_file.NAME) else "a folder"
        result.problems.append(
            f"{where} is {kind}, and is left alone. Rename it, then run `surefoot repair` again."
        )
    elif fault := pointers.fault(inventory, latest := items.pop()):
        here = {item.prefix: item for item in items if item in inventory.own_items}
        # With Surefoot's own, only the newest is ever listed.
        earlier = [] if latest.name else pointers.listed(inventory, list(here))
        prefixes = [prefix for prefix in earlier if verifies(here[prefix])]
        prefixes.append(latest.prefix if latest in inventory.own_items else latest.path)
        backup = pointers.write(inventory, prefixes, always_keep=True)
        result.done.append(
            f"Rebuilt {where}, because {fault}. It now names {quoted(prefixes[-1])}."
            + (f" The old file is kept as {quoted(backup)}." if backup else "")
        )


def _publish(stage: Stage, result: Repair) -> None:
    disk, subject = local.LocalStore("", local.SYSTEM), quoted(stage.target(stage.subject))
    kept, old = stage.target(f"replaced-{os.urandom(2).hex()}"), []

    def keep_old_files() -> None:
        for name in stage.sizes:
            if disk.find(stage.staged(name)) and disk.find(stage.target(name)):
                disk.copy(stage.target(name), disk.join(kept, name))
                old.append(name)

    try:
        outcome = finish(stage, before_publishing=keep_old_files)
    except HeldError as held:
        disk.remove_scratch(kept)
        who = ", ".join(map(quoted, disk.holders(held.path))) or "another process"
        result.problems.append(
            f"The save of {subject} waits for {quoted(held.path)}, which is open in {who}. "
            "Close that, then run `surefoot repair` again."
        )
        return
    if outcome == "claimed":
        result.notes.append(f"A running process is about to finish its save of {subject}.")
    elif outcome == "outdated":
        result.notes.append(f"{quoted(stage.path)} holds an outdated save, and is left alone.")
    else:
        stage.discard()
        result.done.append(
            f"Finished the save of {subject} that `surefoot run` left."
            + (f" What it replaced is kept in {quoted(kept)}." if old else "")
        )
