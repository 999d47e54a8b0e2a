"""An asynchronous run that repeats, as its two threads take turns."""

from localrl.train.grpo import rollouts


class TakingTurns(rollouts._Background):
    """Plays only while the trainer waits for a batch. The update then finds later batches where they were left."""

    def __init__(self, sampler, scheduler):
        self._awaited = set()
        super().__init__(sampler, _Gated(scheduler, lambda: not self._ended >= self._awaited))

    def wait_for(self, runners):
        with self._changed:
            self._awaited = set(runners)
            self._changed.notify_all()
            super().wait_for(runners)
            self._awaited = set()


class _Gated:
    """A scheduler that seems empty unless `is_open()`."""

    def __init__(self, scheduler, is_open):
        self._scheduler, self._is_open = scheduler, is_open

    def __bool__(self):
        return self._is_open() and bool(self._scheduler)

    def __getattr__(self, name):
        return getattr(self._scheduler, name)
