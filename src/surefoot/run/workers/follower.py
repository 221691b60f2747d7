"""Any worker but 0: it writes its data file when the leader calls, and waits for the verdict."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.codec.manifest import Manifest, decode_metrics
from surefoot.errors import SaveError, SurefootError
from surefoot.formats import native
from surefoot.formats.base import Reference
from surefoot.run.checkpoint import Checkpoint
from surefoot.run.workers import receipts, resume
from surefoot.run.workers.collectives import from_json
from surefoot.run.workers.team import IN_STEP, VERDICT, WITHDRAWN, Team, describe
from surefoot.runtime.wording import cause, quoted
from surefoot.state import Captured, Options


class Follower:
    """Stands in for a `Committer`. It never deletes data: only the leader knows what committed."""

    def __init__(self, team: Team) -> None:
        self._team = team

    def resume(self, state: Any, given: Any, options: Options) -> tuple[Checkpoint, Any] | None:
        return resume.follow(self._team, state, given, options)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self._team.turn += 1
        try:
            yield
        except BaseException as error:
            self._team.tell(WITHDRAWN, describe(error))
            raise

    def close(self) -> None:
        pass

    def save(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        team = self._team
        calls: dict[int, Any] = {}  # by attempt
        sent: list[str | None] = []
        try:
            verdict = self._take_part(captured, about.step, calls, sent)
        except BaseException as error:
            team.tell(WITHDRAWN, describe(error))
            raise
        finally:
            team.discard(sent)
        if "lost" in verdict:
            # This comes before looking, so that a slow leader does not commit afterwards.
            team.tell(WITHDRAWN, f"worker 0 {verdict['lost']}")
            return self._without_verdict(calls, about.step, verdict["lost"])
        if "error" in verdict:
            raise from_json(verdict["error"])
        call = calls[max(calls)]
        metrics = decode_metrics(call["metrics"])
        about = Manifest(call["history"], about.step, call["time"], metrics, ())
        return Checkpoint(self._reference(verdict), about)

    def _reference(self, message: Any) -> Reference:
        name = native.parse(message["prefix"])
        assert name
        return name.at(self._team.store, self._team.worker.size)

    def _take_part(
        self, captured: Captured, step: int, calls: dict[int, Any], sent: list[str | None]
    ) -> Any:
        team, receipt, resend_until = self._team, None, 0.0
        while True:  # Each call starts a new wait, so that writing is not taken for silence.
            for messages, lost in team.watch([0]):
                # Resending ends, since the leader takes even a torn message for a sign of life.
                if sent and not sent[-1] and team.listened < resend_until:
                    sent[-1] = team.tell(str(max(calls)), receipt)
                current = [found for found in messages if found.message.turn == team.turn]
                for found in current:
                    if found.message.subject == VERDICT and (verdict := team.read(found)):
                        return verdict
                if lost:
                    return {"lost": lost[0]}
                if any(
                    f.message.turn > team.turn and f.message.subject.isdecimal() for f in messages
                ):
                    if any(found.message.subject == VERDICT for found in current):
                        continue  # It could not be read just now.
                    return {"lost": "went on to a later save"}
                asked = {
                    int(f.message.subject): f for f in current if f.message.subject.isdecimal()
                }
                attempt = max(asked, default=0)
                if attempt > max(calls, default=0) and (call := team.read(asked[attempt])):
                    calls[attempt] = call
                    # Heartbeats stop with the writing, or two that both wait would wait for ever.
                    with team.heartbeats():
                        receipt = self._answer(call, captured, step)
                        sent.append(team.tell(str(attempt), receipt))
                    resend_until = team.listened + team.patience
                    break

    def _answer(self, call: Any, captured: Captured, step: int) -> Any:
        name = native.parse(call["prefix"])
        if name is None or name.step != step:
            return {"error": f"saved step {step} instead", "errno": None}
        try:
            return receipts.write_share(self._team, name, captured, call["digests"])
        except OSError as error:  # By name, since the numbers differ between systems.
            return {"error": cause(error), "errno": errno.errorcode.get(error.errno or 0, "EIO")}
        except Exception as error:
            return {"error": f"could not read its state ({describe(error)})", "errno": None}

    def _without_verdict(self, calls: dict[int, Any], step: int, why: str) -> Checkpoint:
        """The index is the commit, whether or not the leader lived to say so."""
        if calls:
            with contextlib.suppress(SurefootError):
                (reference := self._reference(calls[max(calls)])).open()
                return Checkpoint(reference)
        raise SaveError(
            f"Could not save step {step} to {quoted(self._team.store.locate())}: "
            f"{self._team.named([0])} {why}.",
            path=self._team.store.locate(),
            remedy=f"{IN_STEP} Earlier checkpoints are untouched.",
        )
