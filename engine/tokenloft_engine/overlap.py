"""Keeps a card busy while the host works.

Between two calls of `step`, the card is running the model and the host knows every token that has been drawn. So the
host can work out penalties, grammar masks and seeds for that pass exactly, and plan the next one with one unknown token
for each sequence. One copy takes both to the card, which samples, sends the tokens home, and feeds them to the next
pass without waiting. Limits and allowances are counted ahead; only a stop is seen a pass late, and costs one row.
"""

import logging

from tokenloft_engine.output import Generation
from tokenloft_engine.step import Step, Work
from tokenloft_engine.stepper import Stepper

logger = logging.getLogger(__name__)
_WORTH_A_WAIT = 0.4  # the chance that a guess needs, since the card idles while the host checks guesses


class OverlappedStepper(Stepper):
    """Whatever goes wrong is tried again without overlap, where the requests at fault are found."""

    _under_way: Step | None = None

    def _take_step(self) -> None:
        step, self._under_way = self._under_way, None
        if not (step and self._is_wanted(step)) and not (step := self._start()):
            return
        awaited = {
            part.chunk.sequence: part.draws.start
            for part in step.parts
            if part.draws.stop
            and self._is_open(part.generation)
            and part.chunk.sequence.generated + 1 < part.chunk.sequence.max_tokens
        }
        work = [] if self._guessing_pays(step) else self._work(self._scheduler.plan_ahead(awaited))
        try:
            following, failed = self._runner.finish(step, work, awaited), False
        except Exception as error:
            _note(error)
            following, failed = None, True
        if failed:
            self._recover(step, work)
            return
        for part in step.parts:
            if self._is_open(part.generation):
                self._deliver(part)
        if following and self._is_wanted(following):
            self._put_under_way(following)

    def _start(self) -> Step | None:
        """None if there is nothing to do, or if it had to be done at once."""
        if not (work := self._work(self._scheduler.plan())):
            return None
        work, step = self._speculate(work), None
        if not any(chunk.draft for chunk, _ in work):  # or else where the next step starts is not known
            try:
                step = self._runner.start(work)
            except Exception as error:
                _note(error)
        if step is None:
            self._compute(work)
        for part in step.parts if step else ():
            self._advance(part)
        return step

    def _put_under_way(self, step: Step) -> None:
        """After the tokens that it runs on have arrived, because a page is published under its tokens' hash."""
        self._under_way = step
        for part in step.parts:
            if self._is_open(part.generation):
                self._advance(part)

    def _recover(self, step: Step, work: Work) -> None:
        for part in step.parts:
            if not self._is_open(part.generation):
                continue
            try:
                self._runner.finish(step.only(part), [], {})
            except Exception as error:
                self._fail(part.generation, error)
            else:
                self._deliver(part)
        if work := [(chunk, generation) for chunk, generation in work if self._is_open(generation)]:
            self._compute(work)

    def _guessing_pays(self, step: Step) -> bool:
        """A draft needs the newest token, so the next step has to wait for it."""
        most = self._room_to_guess(step.tokens, len(step.parts))
        drafters = (part.generation.drafter for part in step.parts if most and self._is_open(part.generation))
        confident = [bool(drafter and drafter.propose(most, _WORTH_A_WAIT)) for drafter in drafters]
        return 2 * sum(confident) > len(confident)

    def _is_wanted(self, step: Step) -> bool:
        return any(self._is_open(part.generation) for part in step.parts)

    def _is_open(self, generation: Generation) -> bool:
        return self.generations.get(generation.request.id) is generation  # an id may have been used again


def _note(error: Exception) -> None:
    logger.warning("A step failed (%s), and is tried again without overlap.", type(error).__name__)
