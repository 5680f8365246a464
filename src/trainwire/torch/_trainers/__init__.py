"""Resumes the loop of a library, such as Transformers' or Lightning's, where it stopped. It draws and seeds nothing.

The library's loop passes points: before a step, after its update, and at the end. To resume, the loop is run up to such
a point with no work done, and the state is put in there. So the library itself logs, evaluates and saves what is due.

- `recovery` is what each library's adapter calls, and `search` finds the state that is this trainer's own.
- `points` keeps the last points for a restart, in the records and snapshots of `_progress`.
- `objects` reads and loads weights and optimizers, and `data` keeps the generators and the place in the data.
- `adapting` has what the adapters share, and `upgrade` reads the checkpoints of format 1.
"""
