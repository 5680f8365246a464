"""Looks at a PyTorch job from inside a worker, for signs that it learns the wrong thing. `_diagnosis.wrong` judges.

It only looks: it adds no collective, draws no random number, and never waits for a device during training.

- `watch` puts the hooks in, and `looking` has the means by which they do no harm.
- `models` knows what the job has declared to be replicas, and what they are fed.
- `weights` samples what is trained, `finite` finds what first was not a number, and `learning` what never moves.
- `loaders`, `files` and `settings` see the order of the data, the files that are written, and how the worker began.
"""
