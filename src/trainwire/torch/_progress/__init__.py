"""`Progress`: loops that go on after a restart where they were, with state from the memory of the hosts.

- `loops` has the public class, and `data` gives it the batches and the random numbers.
- `recovery` chooses the state to go on from, and passes each step on to the next three.
- `steps` knows from which state this rank could go on.
- `memory` keeps that for the next attempt, and `transfer` brings it to the ranks that lack it.
- `checkpoints` writes it to storage.
- `objects` reads and loads the script's objects, `state` says what is kept, and `serialization` turns it into bytes.
"""
